"""Ordinary Python in a traced body. Each pattern replays rightly, or is refused."""

import gc
import logging
import os
import sys
import textwrap
import time
import types

import numpy as np
import pytest
import torch

import leanstep
from tests.trace.patterns import CALLBACK, FOLLOWED, LOG, MANAGED, PRELUDE, RECORD, SPACE, WEIGHT

REFUSED = {
    "weak reference is alive": ("r = weakref.ref(a)", "(1 if r() is None else 2)"),
    "`weak`": ("a.weak = weakref.ref(a)", "o = a.weak()\nreturn x * (o.v if o else 0)"),
    "`lock`": ("lock = threading.Lock()", "with lock:\n return x"),
    "`mutex`": ("q = queue.Queue()", "q.qsize()"),
    "kept in C": ("p = ThreadPoolExecutor()", "p.submit(int).result()\np.shutdown()"),
    "`time`": ("", "time.time()"),
    "`now`": ("now = time.perf_counter", "now()"),
    "`monotonic`": ("", "from time import monotonic as m\nreturn x * m()"),
    "`time_ns`": ("s = [time]", "s[0].time_ns()"),
    "`__defaults__`": ("def f(clock=time.time): return clock()", "f()"),
    "`perf_counter`": ("", "t = time.perf_counter()\nprint(t)\nreturn x * t"),
    "`process_time`": ("", "s = []\ns.append(time.process_time())\nreturn x * s[0]"),
    "`getpid`": ("a.info = lambda v: d.update(v=v)", "a.info(os.getpid())\nreturn x * d['v']"),
    "`date`": ("", "datetime.date.today().day"),
    "`urandom`": ("import uuid", "uuid.uuid4().version"),
    "`stat`": ("", "os.path.exists('none')"),
    "`open`": ("name = os.devnull", "with open(name) as f:\n return x * len(f.read())"),
    "written in C": ("path = pathlib.Path(os.devnull)", "len(path.read_text())"),
    "`file`": ("file = io.StringIO('1')", "len(file.read())"),
    "`torch.save`": ("", "torch.save(1, os.devnull)\nreturn x"),
    "`numpy.loadtxt`": ("", "np.loadtxt(['1']).item()"),
    "`torch.initial_seed`": ("", "torch.initial_seed() % 7"),
    "`initial_seed`": ("g = torch.Generator()", "g.initial_seed()"),
    "`get_rng_state`": ("", "torch.get_rng_state().sum()"),
    "random generator": ("", "np.random.default_rng().random()"),
    "`system`": ("system = random.SystemRandom()", "system.random()"),
    "100,001 items": ("s = [1] * 100_001", "s[0]"),
    "`globals`": ("", "globals()['a'].v"),
    "`eval`": ("", "eval('a.v')"),
    "`modules`": ("", "sys.modules['math'].pi"),
    "`__globals__`": ("def f(): pass", "f.__globals__['d']['v']"),
    "`untyped_storage`": ("", "x.untyped_storage().nbytes()"),
    "`_base`": ("", "(x._base is None)"),
    "view of an argument": ("", "x[None].storage_offset()"),
    "text of it": ("", "len(str(x))"),
    "`tag` on an argument": ("", "x.tag = 1\nreturn -x"),
    "`mark` on an argument tensor or on a result": ("", "y = -x\ny.mark = 1\nreturn y"),
    "keeps a new tensor in `last`": ("", "a.last = types.SimpleNamespace(y=-x)\nreturn x"),
    "`v` after a callback": (CALLBACK, MANAGED.format("", "a.v = 3.0")),
    "`u` after a callback": (
        WEIGHT + "a.u = 1\ndef f(): return a.u\n"
        "gm = leanstep.GradManager().attach(w, lambda _, g: g * f())",
        MANAGED.format("", "a.u = 3.0"),
    ),
    "`v`, which a callback": (
        WEIGHT
        + "def f(_, g):\n a.v = float(g)\n return g\ngm = leanstep.GradManager().attach(w, f)",
        MANAGED.format("", "x = x * a.v"),
    ),
    "`d`, which a callback or a step hook": (
        WEIGHT + "def f(*_): d['v'] = 2\nopt.register_step_post_hook(f)",
        "opt.step()\nreturn x * d['v']",
    ),
    "switch": ("", "torch.set_grad_enabled(False)\nreturn x"),
}

LOGS = {
    "`v`": ("", "a.v += 1\nreturn x"),
    "`steps`": ("steps = 0", "global steps\nsteps += 1\nreturn x"),
    "`d`": ("", "d['v'] += 1\nreturn x"),
    "`calls`": ("class C: calls = 0", "C.calls += 1\nreturn x"),
    "`seen`": ("m = nn.Identity(); m.seen = 0", "m.seen += 1\nreturn m(x)"),
    "`sizes`": ("sizes = []", "sizes.append(x.numel())\nreturn x"),
    "`long`": ("long = [0] * 300", "long.append(x.numel())\nreturn x"),
    "`recent`": ("recent = collections.deque([1], 1)", "recent.append(1)\nreturn x"),
    "`times`": ("times = []", "t = time.time()\ntimes.append(time.time() - t)\nreturn x"),
    "`file`": ("file = io.StringIO()", "file.write(f'{time.time()}')\nreturn x"),
    "`open`": ("", "with open(os.devnull, 'a') as f:\n f.write('step')\nreturn x"),
}

# Bodies for which a new attribute of `a` or `n` must not cost a graph.
UNREAD = {
    "printing the time": (
        LOG,
        "t = time.time()\ny = -x\nprint(t, str(y), file=sys.stderr)\nreturn y",
    ),
    "logging the time": (LOG, "t = time.time()\nlog.info('%s', time.time() - t)\nreturn x"),
    "formatting a neighbour": (SPACE, "float('{}'.format(n.v)) * float(f'{a.v}') * (n.v == 1)"),
    "an object that is handed on": (SPACE + "\ndef f(o): return o.v", "f(n) * f(a)"),
    "a decorated method": (
        "@torch.no_grad()\ndef f(o): return o.v\n@contextlib.contextmanager\ndef g(o): yield",
        "with g(a):\n return x * f(a)",
    ),
    "a callback that writes into tensors": (
        WEIGHT
        + "t = torch.zeros(1)\ndef f(_, grad):\n t[0] = grad[...] = 2\n a.norm = 1\n return grad\n"
        "gm = leanstep.GradManager().attach(w, f)",
        MANAGED.format("", "x = t.norm()"),
    ),
    "a class in isinstance": ("", "isinstance(a, datetime.date)"),
    "a library's namesake": ("a.time = a.modules = 1", "a.time * a.modules * len(sys.platform)"),
}


def reset():
    os.environ.pop("PATTERN", None)
    logging.getLogger("pattern").setLevel(0)
    np.seterr(over="warn", under="ignore")
    torch.use_deterministic_algorithms(False)
    torch.set_anomaly_enabled(False)
    torch.set_warn_always(False)
    torch.backends.cuda.matmul.allow_fp16_accumulation = False
    torch.backends.cuda.enable_flash_sdp(True)


def build(setup, body):
    if "\n" not in body:
        body = f"return x * {body}"
    scope = {"__name__": "pattern"}
    exec(COMPILED_PRELUDE, scope)
    exec(f"{setup}\ndef body(x):\n{textwrap.indent(body, ' ')}", scope)
    return scope


COMPILED_PRELUDE = compile(PRELUDE, "<prelude>", "exec")


@pytest.mark.parametrize("name", FOLLOWED)
def test_it_replays_rightly_and_without_a_warning(name):
    setup, body, change = FOLLOWED[name]

    def run(decorate):
        scope = build(setup, body)
        function, seen = decorate(scope["body"]), []
        with pytest.MonkeyPatch.context() as scope["patch"]:
            try:
                for source in ("", "", change, ""):
                    exec(source, scope)
                    seen.append((float(function(torch.ones(()))), scope["a"].v, "made" in scope))
            finally:
                reset()
        return seen

    assert run(leanstep.trace) == run(lambda function: function)


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused(name):
    with pytest.raises(RuntimeError, match=f"trace: .*{name}.*No step was taken"):
        leanstep.trace(build(*REFUSED[name])["body"])(torch.ones(()))
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("name", LOGS)
def test_a_log_is_named_and_then_skipped(name):
    function = leanstep.trace(build(*LOGS[name])["body"])
    with pytest.warns(RuntimeWarning, match=f"trace: .*logs in {name}") as caught:
        function(torch.ones(()))
    function(torch.ones(()))
    assert ([warning.filename for warning in caught], function.captures) == ([__file__], 1)


@pytest.mark.parametrize("name", UNREAD)
def test_it_needs_one_graph(name):
    setup, body = UNREAD[name]
    scope = build(f"{SPACE}\n{setup}", body)
    function = leanstep.trace(scope["body"])
    for scope["a"].unread in range(3):
        scope["n"].unread = scope["a"].unread
        function(torch.ones(()))
    assert function.captures == 1


def test_a_warning_that_is_an_error_takes_no_step():
    scope = build(WEIGHT, "a.v += 1\nw.backward()\nopt.step()")
    with pytest.raises(RuntimeWarning):
        leanstep.trace(scope["body"])(torch.ones(()))
    assert (scope["a"].v, scope["w"].item(), scope["w"].grad) == (1, 1, None)


def test_what_a_dataclass_among_the_arguments_inherits():
    scope = build(RECORD, "1")
    function = leanstep.trace(lambda x, record: x * record.gain)
    function(torch.ones(()), scope["r"])
    scope["R"].gain = 5.0
    assert function(torch.ones(()), scope["r"]) == 5


def test_an_installed_package_is_followed_too(monkeypatch):
    package = types.ModuleType("package")
    package.__file__ = torch.__file__.replace("torch", "package")
    exec("GAIN = 1\ndef scale(x): return x * GAIN", vars(package))
    monkeypatch.setitem(sys.modules, "package", package)
    function = leanstep.trace(lambda x: package.scale(x))
    function(torch.ones(()))
    package.GAIN = 5
    assert function(torch.ones(())) == 5


def test_a_capture_puts_back_the_debugger_and_the_builtins():
    scope, before = build("", "getattr(a, 'v')\nprint(vars(a))"), sys.gettrace()
    names = set(scope)
    leanstep.trace(scope["body"])(torch.ones(()))
    assert (sys.gettrace(), set(scope)) == (before, names)
    debugger = {"__name__": "torch.debugger", "sys": sys}  # Only trusted code can take the hook.
    exec("def set_trace(): sys.settrace(None)", debugger)
    debugger = types.SimpleNamespace(set_trace=debugger["set_trace"])
    with pytest.raises(RuntimeError, match="debugger"):
        leanstep.trace(lambda: debugger.set_trace())()
    assert sys.gettrace() is before


def test_a_callback_of_the_garbage_collector_is_no_part_of_the_step():
    times, thresholds = [], gc.get_threshold()
    gc.callbacks.append(lambda *_: times.append(time.time()))
    gc.set_threshold(1, 10**6)
    try:
        assert leanstep.trace(lambda x: x * len([[] for _ in range(9)]))(torch.ones(())) == 9
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()
    assert times
