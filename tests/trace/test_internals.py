"""Each private name of torch's does what tracing takes it to do."""

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from leanstep import _torch
from leanstep._torch import tracing
from leanstep._trace import inductor, runtime

aten = torch.ops.aten


class Listener(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


def test_switches():
    x = torch.ones(2, 2)
    with Listener() as listener, _torch.without_modes():
        x.sin()
    assert not listener.seen
    assert not tracing.is_autocasting()
    with torch.autocast("cpu"):
        assert tracing.is_autocasting()
        with tracing.no_autocast():
            assert (x @ x).dtype is torch.float32
    with tracing.no_fused_recurrence():
        assert not torch.backends.cudnn.enabled
    assert torch.backends.cudnn.enabled
    assert not tracing.count_function_modes()
    with torch.device("meta"):
        assert tracing.count_function_modes() == 1


def test_fake_tensors_and_storages():
    assert not _torch.is_dispatch_watched()
    with tracing.FakeTensorMode():
        assert _torch.is_dispatch_watched()
        fakes = torch.ones(2), torch.ones(2)
    assert isinstance(fakes[0], tracing.FakeTensor)
    for a, b in (fakes, (torch.ones(2), torch.ones(2))):
        assert runtime.storage_key(a) == runtime.storage_key(a[1:]) != runtime.storage_key(b)


def test_transformed_tensors():
    seen = []
    torch.func.grad(lambda x: seen.append(tracing.is_transformed(x)) or x)(torch.ones(()))
    assert (seen, tracing.is_transformed(torch.ones(()))) == ([True], False)


def test_operators():
    assert isinstance(aten.neg.default, tracing.Operator)
    assert tracing.entry_point(aten.neg.default)(torch.ones(1)) == -1
    for operator, args, written in [
        (aten.add.Tensor, "ab", []),
        (aten.add_.Tensor, "ab", ["a"]),
        (aten.native_batch_norm.default, (*"xwbmv", True), ["m", "v"]),
        (aten.native_batch_norm.default, (*"xwbmv", False), []),
    ]:
        named = _torch.named_arguments(operator, args, {})
        assert tracing.written_values(operator, named) == written


def test_a_mode_sees_inside_a_kernel():
    class Inside(tracing.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(tracing.takes_generator(func))
            return func(*args, **(kwargs or {}))

    seen = []
    with Inside():
        tracing.run_cpu_kernel(aten.randn.default, ([2],), {})
    assert seen == [False, True]


def test_hooks_and_members():
    module = nn.Linear(1, 1)
    assert _torch.hook_tables(module.bias) == (None, None)
    module.weight.register_hook(abs)
    module.bias.register_post_accumulate_grad_hook(id)
    assert all(any(_torch.hook_tables(param)) for param in module.parameters())
    assert _torch.gradient_hooks(module.weight) == [abs]
    assert _torch.accumulation_hooks(module.bias) == [id]
    assert [len(vars(module)[name]) for name in tracing.MODULE_MEMBERS] == [2, 0, 0]
    with nn.modules.module.register_module_forward_hook(print):
        assert sum(map(len, _torch.global_module_hooks())) == 1


def test_the_mode_sees_what_backward_runs_and_every_read_of_grad():
    x, unused = (torch.ones((), requires_grad=True) for _ in range(2))
    x.register_hook(torch.neg)
    listener = Listener()
    grads = tracing.differentiate([x * 3], [None], [x, unused], retain_graph=False, mode=listener)
    assert (grads, x.grad) == ((-3, None), None)
    with listener:
        assert x.grad is None
    assert torch.neg in listener.seen
    assert listener.seen[-1] == tracing.GRAD_ATTRIBUTES[0].__get__


def test_getters_and_setters_of_switches():
    unchanged = tracing.guard_global_state()
    with torch.no_grad():
        assert not unchanged()
    for getter, setter in tracing.KERNEL_SWITCHES:
        before = getter()
        setter(not before)
        flipped = getter()
        setter(before)
        assert (flipped, getter()) == (not before, before)
    before = [getter() for getter in tracing.OTHER_SWITCHES]
    with torch.autograd.graph.saved_tensors_hooks(abs, abs):
        assert [getter() for getter in tracing.OTHER_SWITCHES] != before
    assert unchanged()
    assert tracing.precisions()[0] == "none"
    with torch.device("meta"), Listener() as listener:
        assert tracing.foreign_function_modes() == [listener]


def test_a_steps_hooks_and_a_spent_graph():
    opt = torch.optim.SGD([x := torch.ones((), requires_grad=True)])
    opt.register_step_pre_hook(abs)
    opt.register_step_post_hook(id)
    assert _torch.step_hooks(opt) == [abs, id]
    y = x.sin()
    assert not tracing.is_spent(y)
    y.backward()
    assert tracing.is_spent(y + 1)


def test_inductor_has_our_options():
    from torch._inductor import config

    assert all(hasattr(config, name) for name in inductor._OPTIONS)
