"""Tensors that have no memory of their own, and so see every use that is made of them.

Torch hands each operator on such a tensor to its class. An operator that the class knows nothing
about runs on the real memory, once that is up to date. Python's ways to the raw memory go through
the methods below, and C++ that goes around both finds no address, and raises.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from leanstep import _torch
from leanstep._nest import map_tensors
from leanstep._torch import past_wrapper_key

aten = torch.ops.aten

_DATA = vars(torch._C.TensorBase)["data"]

#: The one cause for lending memory that gives more away than the tensor itself can reach.
STORAGE = "Tensor.untyped_storage"

#: The views that are wrappers again, and so cost nothing until they are used.
VIEWS = frozenset(
    {
        *(aten.alias, aten.as_strided, aten.detach, aten.diagonal, aten.expand, aten.permute),
        *(aten._reshape_alias, aten.select, aten.slice, aten.split, aten.split_with_sizes),
        *(aten.squeeze, aten.t, aten.transpose, aten.unbind, aten.unfold, aten.unsqueeze),
        *(aten._unsafe_view, aten.view),
    }
)

#: The operators that take only the shape, dtype and device of their first argument.
TEMPLATES = frozenset(
    {
        *(aten.empty_like, aten.full_like, aten.ones_like, aten.zeros_like, aten.rand_like),
        *(aten.randn_like, aten.randint_like, aten.new_empty, aten.new_empty_strided),
        *(aten.new_full, aten.new_ones, aten.new_zeros),
    }
)


class Geometry(NamedTuple):
    """Where a tensor's elements lie in its storage."""

    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        return cls(tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype)  # type: ignore[arg-type]

    def over(self, storage: torch.UntypedStorage) -> Tensor:
        """Return a tensor that lies like this in a storage. It raises if that is too short."""
        flat = torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage)
        return flat.as_strided(self.shape, self.strides, self.offset).data

    def rows_in(self, whole: "Geometry") -> range:
        """Return the rows that this reaches of a row-major tensor in the same storage."""
        size = whole.shape[1:].numel() * whole.dtype.itemsize
        if not size or not self.shape.numel():
            return range(0)
        reach = sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True)) + 1
        start = self.offset * self.dtype.itemsize - whole.offset * whole.dtype.itemsize
        stop = start + reach * self.dtype.itemsize
        return range(max(start // size, 0), min(-(-stop // size), whole.shape[0]))


def _on_memory(name: str) -> Callable[..., Any]:
    """Make a method that needs the memory itself, and may keep it or write to it."""

    def method(self: "Wrapper", *args: Any, **kwargs: Any) -> Any:
        memory = self._lend(f"Tensor.{name}").requires_grad_(self.requires_grad)
        result = getattr(memory, name)(*args, **kwargs)
        return self if result is memory else result

    return _torch.eager(method)


def _on_template(name: str) -> Callable[..., Any]:
    """Make a method that needs only the dtype and the device."""

    def method(self: "Wrapper", *args: Any, **kwargs: Any) -> Any:
        return getattr(self._make_template(), name)(*args, **kwargs)

    return method


class Wrapper(Tensor):
    """The base of a table's weight and of its gradient. A subclass says where the values are.

    Attributes:
        _exposed: Whether it has been given its memory after all, for C++ that reads it raw.
    """

    __torch_function__ = _torch.no_torch_function
    _exposed = False
    #: Operators with a cheaper way than `_run`. One may return `NotImplemented`.
    _shortcuts: ClassVar[dict[Any, Callable[..., Any]]]

    def __init_subclass__(cls) -> None:
        _torch.allow_in_control_flow(cls)

    def _alias(self, geometry: Geometry) -> Self:
        """Return another wrapper of the same values."""
        raise NotImplementedError

    def _capacity(self) -> int:
        """Return the bytes in the storage that this stands for."""
        raise NotImplementedError

    def _lend(self, cause: str | None) -> Tensor:
        """Return the real memory, which stays up to date for as long as anything holds it."""
        raise NotImplementedError

    def _assign(self, data: Tensor) -> None:
        """Do `self.data = data`."""
        raise NotImplementedError

    @classmethod
    def _run(cls, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run any operator on the real memory. See `call_with`."""
        raise NotImplementedError

    @classmethod
    def _make(cls, geometry: Geometry, device: torch.device) -> Self:
        shape, strides, offset, dtype = geometry
        self = _torch.make_wrapper(
            cls,
            shape,
            strides,
            offset,
            dtype=dtype,
            device=device,
            storage_size=_torch.NO_SIZE,
            _extra_dispatch_keys=_torch.WRAPPER_KEYS,
        )
        _torch.forbid_address(self)
        return self

    def _reshape(self, geometry: Geometry, device: torch.device) -> None:
        """Take another geometry, in place, and let go of any memory that was exposed."""
        with torch.inference_mode(self.is_inference()), past_wrapper_key():
            _DATA.__set__(self, self._make(geometry, device))
        vars(self).pop("_exposed", None)

    def _expose(self, cause: str | None, *, as_plain: bool = False) -> None:
        """Put the real memory in this tensor, for C++ that won't ask. Operators still come here.

        If C++ is about to copy its dispatch keys too, it must be `as_plain` as it can be.
        """
        with torch.inference_mode(self.is_inference()), past_wrapper_key():
            real = carrier = self._lend(cause)
            if not as_plain:
                carrier = self._make(Geometry.of(real), real.device)
                with _torch.past_wrappers():
                    carrier.set_(real)  # type: ignore[call-overload]
            _DATA.__set__(self, carrier)
        self._exposed = True

    @classmethod
    @_torch.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        shortcut = cls._shortcuts.get(func)
        if shortcut is not None and (result := shortcut(func, args, kwargs)) is not NotImplemented:
            return result
        if isinstance(first := args[0] if args else None, Wrapper):
            # In inference mode, operators come here before they are broken down into others.
            if func.is_view and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            if func.overloadpacket in VIEWS:
                return first._view(func, args[1:], kwargs)
            if func.overloadpacket in TEMPLATES and "out" not in kwargs:
                options = {**kwargs, "device": kwargs.get("device") or first.device}
                return func(first._skeleton(), *args[1:], **options)
        return cls._run(func, args, kwargs)

    def _empty_storage(self) -> torch.UntypedStorage:
        return torch.UntypedStorage(self._capacity(), device="meta")

    def _skeleton(self) -> Tensor:
        """Return a tensor on the meta device that lies as this one does."""
        with _torch.untraced():
            return Geometry.of(self).over(self._empty_storage())

    def _view(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with _torch.untraced():
            views = func(self._skeleton(), *args, **kwargs)

        def wrap(view: Tensor) -> Tensor:
            alias = self._alias(Geometry.of(view))
            _torch.share_storage(alias, self)  # C++ tells aliases by that, empty though it is.
            return alias

        with torch.inference_mode(self.is_inference()):
            return map_tensors(Tensor, wrap, views)

    @property
    def data(self) -> Tensor:
        return _DATA.__get__(self)

    @data.setter
    def data(self, data: Tensor) -> None:
        # Torch raises here what it would for any tensor, such as for a sparse one.
        probe = self._make_template()
        template = data._make_template() if isinstance(data, Wrapper) else data
        probe.requires_grad_(self.requires_grad).data = template
        del probe
        self._assign(data)

    def _make_template(self) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device=self.device)

    numpy, data_ptr, const_data_ptr = map(_on_memory, ("numpy", "data_ptr", "const_data_ptr"))
    __dlpack__, apply_, map_, map2_ = map(_on_memory, ("__dlpack__", "apply_", "map_", "map2_"))
    new, new_tensor = map(_on_template, ("new", "new_tensor"))

    def untyped_storage(self) -> Any:
        if _torch.is_compiling():  # The compiler is only describing its inputs.
            return self._empty_storage()
        return self._lend(STORAGE).untyped_storage()

    def _copy(self) -> Tensor:
        """Return the values as a plain tensor."""
        return torch.empty_like(self, requires_grad=False).copy_(self.detach())

    @_torch.eager
    def __float__(self) -> float:
        """`torch.tensor([weight[0, 0]])` asks for this with tensor classes switched off."""
        if self.numel() != 1:
            return super().__float__()
        return float(self._run(aten._local_scalar_dense.default, (self,), {}))

    def tolist(self) -> Any:
        return self._copy().tolist()

    def as_subclass(self, cls: Any) -> Any:
        """A class that is given the memory can't be trusted to ask for it."""
        if cls is type(self):
            return aten.alias.default(self)
        return _Plain.apply(self).as_subclass(cls)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(_Plain.apply(self) if self.grad_fn else self._as_plain("repr"))

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else object.__format__(self, spec)

    def _as_plain(self, cause: str) -> Tensor:
        """Return a leaf of the class that this stands for, in the same memory."""
        return self._lend(cause).requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_plain("pickle or torch.save").__reduce_ex__(protocol)


class _Plain(torch.autograd.Function):
    """A wrapper's memory as a plain tensor, through which gradients still reach the wrapper."""

    @staticmethod
    def forward(ctx: Any, wrapper: Wrapper) -> Tensor:
        return wrapper._lend("Tensor.as_subclass")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def memory_of(tensor: Tensor, cause: str) -> Tensor:
    """Return a wrapper's real memory, or any other tensor as it is."""
    return tensor._lend(cause) if isinstance(tensor, Wrapper) else tensor


def call_with(
    kind: type[Wrapper],
    memory: Callable[[Any, bool], Tensor],
    func: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    """Call an operator with `memory(wrapper, is_written)` in place of each wrapper of one kind."""
    written: set[int] = set()
    for position, name in _torch.written_arguments(func):
        value = args[position] if position < len(args) else kwargs.get(name)
        written.update(map(id, value) if isinstance(value, list) else [id(value)])
    # Batch norm doesn't own up to writing its statistics, nor a collective to writing anything.
    trusted = func.namespace == "aten" and "batch_norm" not in func.name()
    pairs: dict[int, tuple[Wrapper, Tensor, int]] = {}

    def unwrap(wrapper: Wrapper) -> Tensor:
        if id(wrapper) not in pairs:
            real = memory(wrapper, id(wrapper) in written or not trusted)
            pairs[id(wrapper)] = wrapper, real, _torch.storage_of(real)
        return pairs[id(wrapper)][1]

    real_args, real_kwargs = map_tensors(kind, unwrap, (args, kwargs))
    result = func(*real_args, **real_kwargs)
    changed = [pairs[key] for key in written if key in pairs]
    for wrapper, real, storage in changed:
        moved = _torch.storage_of(real) != storage or real.stride() != wrapper.stride()
        if moved or real.shape != wrapper.shape or torch.Tag.inplace_view in func.tags:
            wrapper._assign(real)  # by `set_`, `t_` or `resize_`, say
    wrappers = {id(real): wrapper for wrapper, real, _ in changed}
    return map_tensors(Tensor, lambda x: wrappers.get(id(x), x), result) if changed else result


@_torch.never_compiled
def _before_set_data(target: Tensor, source: Tensor) -> bool:
    """Torch asks this at the start of `target.data = source`, which then takes the storage."""
    if isinstance(source, Wrapper) and not isinstance(target, Wrapper):
        source._expose("other.data = table", as_plain=True)
    with past_wrapper_key():
        return aten._has_compatible_shallow_copy_type.default(target, source)


@_torch.never_compiled
def _with_copies(func: Any, *args: Any, **kwargs: Any) -> Any:
    args, inputs = map_tensors(Wrapper, Wrapper._copy, (args, kwargs | {"out": None}))
    with past_wrapper_key():
        return func(*args, **inputs | {"out": kwargs["out"]})


_everything_else = torch.library.Library("_", "IMPL")
_everything_else.fallback(torch.library.fallthrough_kernel, _torch.WRAPPER_KEY)

#: Holds the kernels that see a wrapper before autograd does.
EARLY_KERNELS = torch.library.Library("aten", "IMPL")
EARLY_KERNELS.impl("_has_compatible_shallow_copy_type", _before_set_data, _torch.WRAPPER_KEY)

# Given a tensor of any subclass, torch's own leave `out` unwritten.
for _name in ("atol_rtol_tensor_out", "atol_rtol_float_out", "out", "out_tol_tensor"):
    _rank = getattr(aten.linalg_matrix_rank, _name)
    EARLY_KERNELS.impl(_rank, functools.partial(_with_copies, _rank), _torch.WRAPPER_KEY)
