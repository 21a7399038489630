"""What every optimizer must do, whatever its rule."""

import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from leanstep._rows import as_sparse
from leanstep._tables.gradient import Gradient
from leanstep._tables.lookup import gather
from leanstep._torch import sparse_parts
from leanstep.testing._compare import assert_close

Factory: TypeAlias = Callable[[list[Parameter]], Optimizer]

_SHAPE = torch.Size((6, 3))
# Rows come and go, and row 5 is never listed.
_BATCHES = ([0, 2, 2, 4], [1, 0], [4, 4, 4, 3], [2], [0, 1, 3, 1], [2, 4])


@dataclass(frozen=True)
class _Subject:
    """The optimizer under test, and the setting in which it runs."""

    make: Factory
    layouts: tuple[str, ...]
    dtype: torch.dtype
    device: torch.device

    def random(self, shape: Sequence[int], seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        values = torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
        return values.to(self.device, self.dtype)

    def start(self, count: int = 1) -> tuple[list[Parameter], Optimizer]:
        params = [Parameter(self.random(_SHAPE, seed)) for seed in range(count)]
        return params, self.make(params)

    def gradient(self, layout: str, step: int) -> Tensor:
        ids = torch.tensor(_BATCHES[step], device=self.device)
        grad = as_sparse(ids, self.random((len(ids), *_SHAPE[1:]), 100 + step), _SHAPE)
        return grad if layout == "sparse" else grad.to_dense()

    def gradients(self, layout: str, start: int = 0, stop: int = len(_BATCHES)) -> list[Tensor]:
        return [self.gradient(layout, step) for step in range(start, stop)]

    def after(self, grads: Iterable[Tensor]) -> Tensor:
        """Return the weights of a new run that has taken the given gradients."""
        return _feed(*self.start(), grads)


def _feed(params: Sequence[Parameter], optimizer: Optimizer, grads: Iterable[Tensor]) -> Tensor:
    for grad in grads:
        for param in params:
            param.grad = grad.clone()
        optimizer.step()
    return params[0].detach().clone()


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


def _converge(subject: _Subject, index_dtype: torch.dtype | None) -> None:
    """Fit as the learning rate falls to zero, or else at a constant one, which FTRL needs."""
    try:
        _fit(subject, index_dtype, anneal=True)
    except AssertionError:
        _fit(subject, index_dtype, anneal=False)


def _fit(subject: _Subject, index_dtype: torch.dtype | None, *, anneal: bool) -> None:
    """Fit 5 weights to 20 binary samples, one a step."""
    steps, generator = 2000, torch.Generator().manual_seed(0)
    target = subject.random((5,), 7).clamp(-1, 1)
    # How often each sample lists each weight. Listed twice, it counts half each time.
    listings = torch.randint(0, 2, (20, 5), generator=generator, device="cpu")
    listings *= torch.randint(1, 3, (20, 5), generator=generator, device="cpu")
    samples = []
    for counts in listings.to(subject.device):
        x = (counts > 0).to(subject.dtype)
        ids = torch.repeat_interleave(counts)
        shares = x if index_dtype is None else 1 / counts[ids].to(subject.dtype)
        samples.append((ids.to(index_dtype), shares, x @ target))
    weights = Parameter(torch.zeros_like(target))
    optimizer = subject.make([weights])
    group = optimizer.param_groups[0]
    lr = float(group["lr"])
    order = torch.randint(0, 20, (steps,), generator=generator, device="cpu").tolist()
    for step, (ids, shares, y) in enumerate(samples[i] for i in order):
        group["lr"] = lr * min(1, 2 * (1 - step / steps)) ** 2 if anneal else lr
        weights.grad = None
        read = weights if index_dtype is None else gather(weights, ids)
        (read @ shares - y).square().backward()
        optimizer.step()
    assert_close(weights, target, atol=0.01, rtol=0, msg="the fitted weights")


def _dense_convergence(subject: _Subject) -> None:
    _converge(subject, None)


def _sparse_convergence(subject: _Subject) -> None:
    _converge(subject, torch.int32)
    _converge(subject, torch.int64)


def _duplicates(subject: _Subject) -> None:
    grads = subject.gradients("sparse")
    summed = [grad.coalesce() for grad in grads]
    assert_close(subject.after(grads), subject.after(summed), msg="with and without duplicates")


def _index_dtypes(subject: _Subject) -> None:
    results = []
    for dtype in (torch.int32, torch.int64):
        (param,), optimizer = subject.start()
        for batch in _BATCHES:
            param.grad = None
            ids = torch.tensor(batch, dtype=dtype, device=subject.device)
            gather(param, ids).square().sum().backward()
            optimizer.step()
        results.append(param)
    assert_close(results[0], results[1], atol=0, rtol=0, msg="with int32 and with int64 indices")
    _require(not torch.equal(results[0], subject.random(_SHAPE, 0)), "the weights never moved")


def _empty_indices(subject: _Subject) -> None:
    """An empty gradient either leaves the weights alone, as lazy rules do, or counts as zeros."""
    grads = subject.gradients("sparse", stop=2)
    zeros = torch.zeros(_SHAPE, dtype=subject.dtype, device=subject.device)
    every_row = as_sparse(torch.arange(len(zeros), device=subject.device), zeros, _SHAPE)
    result = subject.after([*grads, zeros.to_sparse(1)])
    if not torch.allclose(result, subject.after(grads), atol=1e-7, rtol=1e-6):
        expected = subject.after([*grads, every_row])
        assert_close(result, expected, msg="after an empty gradient, and after one of zeros")


def _layouts_agree(subject: _Subject) -> None:
    dense = subject.gradients("dense")
    ids = torch.arange(_SHAPE[0], device=subject.device)
    sparse = [as_sparse(ids.flip(0), grad.flip(0), _SHAPE) for grad in dense]
    message = "with sparse gradients that list every row, and with dense ones"
    assert_close(subject.after(sparse), subject.after(dense), msg=message)


def _grad_untouched(subject: _Subject) -> None:
    def contents(grad: Tensor) -> Sequence[Tensor]:
        return sparse_parts(grad) if grad.is_sparse and type(grad) is not Gradient else (grad,)

    for layout in subject.layouts:
        (param,), optimizer = subject.start()
        for grad in subject.gradients(layout, stop=3):
            param.grad = given = grad.clone()
            optimizer.step()
            _require(param.grad is given, f"step() replaced a {layout} .grad")
            assert_close(contents(given), contents(grad), 0, 0, msg=f"a {layout} .grad")


def _learning_rate(subject: _Subject) -> None:
    for layout in subject.layouts:
        results = {}
        for factor in (1.0, 0.5, 0.0):
            params, optimizer = subject.start()
            before = _feed(params, optimizer, subject.gradients(layout, stop=2))
            group = optimizer.param_groups[0]
            group["lr"] = group["lr"] * factor  # Not in place: a tensor may be the caller's.
            results[factor] = _feed(params, optimizer, subject.gradients(layout, 2, 4))
        assert_close(results[0.0], before, msg=f"after {layout} steps at lr=0, and before them")
        changed = not torch.equal(results[1.0], results[0.5])
        _require(changed, f"halving lr between {layout} steps changed nothing")


def _iteration_count(subject: _Subject) -> None:
    for layout in subject.layouts:
        params, optimizer = subject.start(count=3)
        grads = subject.gradients(layout, stop=3)
        _feed(params, optimizer, grads)
        counts = [state["step"] for state in optimizer.state.values() if "step" in state]
        if hasattr(optimizer, "auxiliary_parameters"):
            counts += optimizer.auxiliary_parameters().shared
        found = [int(count) for count in counts]
        _require(set(found) <= {3}, f"3 {layout} steps of 3 parameters were counted as {found}")
        # A count that the optimizer keeps to itself shows in the weights.
        alone = [Parameter(subject.random(_SHAPE, 2))]
        expected = _feed(alone, subject.make(alone), grads)
        assert_close(params[2], expected, msg="a parameter stepped with two others, and alone")


def _resume(subject: _Subject) -> None:
    for layout in subject.layouts:
        params, optimizer = subject.start()
        copies = [Parameter(_feed(params, optimizer, subject.gradients(layout, stop=3)))]
        file = io.BytesIO()
        torch.save(optimizer.state_dict(), file)
        file.seek(0)
        resumed = subject.make(copies)
        resumed.load_state_dict(torch.load(file, weights_only=True))
        rest = subject.gradients(layout, start=3)
        message = f"a resumed {layout} run, and the one that was saved"
        assert_close(_feed(copies, resumed, rest), _feed(params, optimizer, rest), msg=message)


# Each check, with the layouts of gradient that it can't do without.
_CHECKS: dict[str, tuple[Callable[[_Subject], None], set[str]]] = {
    "duplicates": (_duplicates, {"sparse"}),
    "index_dtypes": (_index_dtypes, {"sparse"}),
    "empty_indices": (_empty_indices, {"sparse"}),
    "layouts_agree": (_layouts_agree, {"dense", "sparse"}),
    "grad_untouched": (_grad_untouched, set()),
    "learning_rate": (_learning_rate, set()),
    "iteration_count": (_iteration_count, set()),
    "resume": (_resume, set()),
    "dense_convergence": (_dense_convergence, {"dense"}),
    "sparse_convergence": (_sparse_convergence, {"sparse"}),
}

#: The names of the checks that `check_optimizer` runs, to parametrize a test with.
CHECKS: tuple[str, ...] = tuple(_CHECKS)


def check_optimizer(
    make: Factory,
    checks: str | Iterable[str] = CHECKS,
    *,
    dense: bool = True,
    sparse: bool = True,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str | None = None,
) -> None:
    """Run the conformance suite on an optimizer, which may be any `torch.optim.Optimizer`.

    | check | it passes if |
    | --- | --- |
    | `duplicates` | Repeated ids give what their sum gives. |
    | `index_dtypes` | int32 and int64 indices give the same weights. |
    | `empty_indices` | An empty gradient changes no weight, or acts as a gradient of zeros. |
    | `layouts_agree` | A sparse gradient that lists every row acts as the dense one does. |
    | `grad_untouched` | `step()` neither edits nor replaces `.grad`. |
    | `learning_rate` | A change of `lr` takes effect at the next step, and 0 stops the weights. |
    | `iteration_count` | A step counts once, however many parameters there are. |
    | `resume` | A state dict loads with `weights_only=True`, and the run goes on unchanged. |
    | `dense_convergence`, `sparse_convergence` | It fits a noiseless linear model to within 0.01. |

    Args:
        make: Builds the optimizer for a list of parameters. For the two convergence checks it
            needs no weight decay, and a learning rate that suits weights and gradients of order 1.
            They hold it for 1,000 steps, and bring it down to zero over 1,000 more.
        checks: One or more of the names in `CHECKS`.
        dense: Whether it takes dense gradients. Checks that need them are left out if not.
        sparse: Whether it takes sparse ones.
        dtype: The parameters' dtype: float32 or float64.
        device: The parameters' device. By default, torch's default.

    Raises:
        AssertionError: It names the first check that failed.

    Examples:
        >>> import torch, leanstep
        >>> def make(params):
        ...     return torch.optim.Adam(params, lr=0.05)
        >>> leanstep.testing.check_optimizer(make, ["resume", "learning_rate"], sparse=False)
    """
    names = [checks] if isinstance(checks, str) else list(checks)
    if unknown := [name for name in names if name not in _CHECKS]:
        raise ValueError(f"check_optimizer: there are no checks {unknown}. Choose among {CHECKS}.")
    layouts = tuple(name for name, taken in (("dense", dense), ("sparse", sparse)) if taken)
    if not layouts:
        raise ValueError("check_optimizer: dense and sparse are both false. Allow one of them.")
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(f"check_optimizer: dtype={dtype}. Pass torch.float32 or torch.float64.")
    subject = _Subject(make, layouts, dtype, torch.device(device or torch.get_default_device()))
    for name in names:
        check, needed = _CHECKS[name]
        try:
            if needed <= set(layouts):
                check(subject)
        except AssertionError as error:
            raise AssertionError(f"The check {name!r} failed: {error}") from error
        except Exception as error:
            error.add_note(
                f"Raised in the check {name!r}. If the optimizer takes only one layout of "
                "gradient, pass sparse=False or dense=False."
            )
            raise
