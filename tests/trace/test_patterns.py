"""Ordinary Python in a traced body. Each pattern replays rightly, or is named at capture.

A pattern is three pieces of source: a setup, the body of `def body(x)`, and a change that is made
between calls. A body of one line is an expression, by which `x` is multiplied.
"""

import gc
import sys
import textwrap
import time
import types

import pytest
import torch

import leanstep

PRELUDE = """
import argparse, array, collections, configparser, contextlib, contextvars, copy, dataclasses
import datetime, enum, functools, io, itertools, logging, math, operator, os, pathlib, queue
import random, threading, time, types, typing, weakref
from concurrent.futures import ThreadPoolExecutor
import numpy as np, torch, leanstep
from torch import nn

class Thing:
    pass

a, d = Thing(), {"v": 1.0}
a.v = 1.0
"""
SET_A, SET_D = "a.v = 5.0", "d['v'] = 5.0"
RECORD = "@dataclasses.dataclass\nclass R:\n v: float = 1.0\n gain = 1.0\nr = R()"
BASE = """
class Base(nn.Module):
 gain = 1.0
 def forward(self): return a.v
 def other(self): return d['v']
"""
CLOSURE = """
def make(own):
 return lambda *_: own.v
"""
WEIGHT = "w = nn.Parameter(torch.ones(()))\nopt = leanstep.optim.SGD([w], lr=0.5)\n"
GRADIENT = "w.grad = None\n(w * x).backward()\nreturn w.grad.clone()"
MANAGED = "w.grad = None\n{}\nwith gm: gm.backward(w * x)\n{}\nreturn w.grad.clone()"
CALLBACK = WEIGHT + "gm = leanstep.GradManager().attach(w, lambda _, g: g * a.v)"


def method(name, result="self.v", arguments="*_"):
    return f"class C:\n v = 1.0\n def {name}(self, {arguments}): return {result}\nc = C()"


def child(source):
    return f"{BASE}class Child(Base):\n def forward(self): return {source}\nm = Child()"


FOLLOWED = {
    "super": (child("super().forward()"), "m()", SET_A),
    "super, another method": (child("super().other()"), "m()", SET_D),
    "super, by name": (child("Base.forward(self)"), "m()", SET_A),
    "super, replaced": (child("super().other()"), "m()", "Base.other = lambda _: 7"),
    "super, attribute": (child("super().gain"), "m()", "Base.gain = 5.0"),
    "type(self)": (child("type(self).gain"), "m()", "Base.gain = 5.0"),
    "an override": (child("self.other()"), "m()", "Child.other = lambda _: 7"),
    "a module's class": (child("2"), "m()", "m.__class__ = Base"),
    "an object's class": (method("f"), "c.f()", "c.__class__ = type('D', (), {'f': lambda _: 7})"),
    "a method set on the object": (method("f"), "c.f()", "c.f = lambda: 7"),
    "a property": (method("f") + "\nC.p = property(C.f)", "c.p", "c.v = 5.0"),
    "a cached property": (
        "class C:\n @functools.cached_property\n def p(self): return a.v\nc = C(); c.p",
        "c.p",
        SET_A + "; del c.p",
    ),
    "a class method": (method("f") + "\nC.g = classmethod(C.f)", "C.g()", "C.v = 5.0"),
    "a descriptor": (method("__get__") + "\nThing.p = c", "a.p", "c.v = 5.0"),
    "__getattr__": (method("__getattr__", "getattr(a, n)", "n") + "; a.w = 1", "c.w", "a.w = 5.0"),
    "__getitem__": (method("__getitem__"), "c[0]", "c.v = 5.0"),
    "__abs__": (method("__abs__"), "abs(c)", "c.v = 5.0"),
    "__eq__": (method("__eq__", "self.v == 1"), "(c == 0)", "c.v = 5.0"),
    "__str__": (method("__str__", "str(self.v)"), "float(str(c))", "c.v = 5.0"),
    "a decorated __call__": (
        method("__call__") + "\nC.__call__ = (lambda f: lambda s: f(s) * a.v)(C.__call__)",
        "c()",
        SET_A,
    ),
    "slots": ("class S: __slots__ = ('v',)\ns = S(); s.v = 1", "s.v", "s.v = 5"),
    "a slot that was unset": ("class S: __slots__ = ('v',)\ns = S()", "hasattr(s, 'v')", "s.v = 5"),
    "a metaclass's method": (
        "class M(type):\n def f(cls): return a.v\nclass C(metaclass=M): pass",
        "C.f()",
        SET_A,
    ),
    "an optimizer's attribute": (WEIGHT + "opt.v = 1.0", "opt.v", "opt.v = 5.0"),
    "an optimizer's defaults": (WEIGHT, "opt.defaults['lr']", "opt.defaults['lr'] = 5.0"),
    "a learning rate": (WEIGHT, "opt.param_groups[0]['lr']", "opt.param_groups[0]['lr'] = 5.0"),
    "a tensor's attribute": (WEIGHT + "w.v = 1.0", "w.v", "w.v = 5.0"),
    "a tensor's new attribute": (WEIGHT, "getattr(w, 'v', 1)", "w.v = 5.0"),
    "a distribution's tensor": (
        "p = torch.distributions.Normal(0.0, 1.0, validate_args=False)",
        "p.log_prob(x)",
        "p.loc = torch.tensor(5.0)",
    ),
    "an object in a set": ("s = {a}", "sum(m.v for m in s)", SET_A),
    "an object in a frozen set": ("s = frozenset([a])", "sum(m.v for m in s)", SET_A),
    "an object as a key": ("s = {a: 0}", "sum(m.v for m in s)", SET_A),
    "an object in an array": ("s = np.array([a])", "s[0].v", SET_A),
    "an object in a long tuple": ("s = (a,) * 300", "s[-1].v", SET_A),
    "a named tuple": ("s = collections.namedtuple('N', 'f')(a)", "s.f.v", SET_A),
    "an enum's attribute": ("E = enum.Enum('E', 'A'); E.A.v = 1", "E.A.v", "E.A.v = 5"),
    "a mapping proxy": ("p = types.MappingProxyType(d)", "p['v']", SET_D),
    "a dict's view": ("view = d.values()", "sum(view)", SET_D),
    "a dict's bound method": ("get = d.get", "get('v')", SET_D),
    "a key that was absent": ("", "d.get('w', 1)", "d['w'] = 5.0"),
    "a default dict": ("c = collections.defaultdict(lambda: a.v)", "c.pop(0, c[0])", SET_A),
    "a counter": ("c = collections.Counter(v=1)", "c['v']", "c.update(v=4)"),
    "a dict's subclass": ("class D(dict): pass\nc = D(); c.v = 1", "c.v", "c.v = 5"),
    "a user list": ("c = collections.UserList([1])", "c[0]", "c[0] = 5"),
    "a namespace": ("c = argparse.Namespace(v=1)", "c.v", "c.v = 5"),
    "a context variable": ("c = contextvars.ContextVar('c', default=1)", "c.get()", "c.set(5)"),
    "getattr by a variable": ("name = 'v'", "getattr(a, name)", SET_A),
    "getattr by a made name": ("a.w0 = 1", "getattr(a, f'w{len(d) - 1}')", "a.w0 = 5"),
    "hasattr": ("name = 'w'", "hasattr(a, name)", "a.w = 5"),
    "AttributeError": ("", "try: return x * a.w\nexcept AttributeError: return x", "a.w = 5"),
    "vars": ("", "sum(vars(a).values())", SET_A),
    "__dict__": ("", "a.__dict__['v']", SET_A),
    "a class attribute that the body makes": ("", "Thing.v = 2\nreturn x * a.v", SET_A),
    "vars, with one more": ("", "sum(vars(a).values())", "a.w = 5"),
    "vars of a module": ("m = nn.Dropout(0.5)", "vars(m)['p']", "m.p = 0.1"),
    "asdict": (RECORD, "dataclasses.asdict(r)['v']", "r.v = 5.0"),
    "replace": (RECORD, "dataclasses.replace(r).v", "r.v = 5.0"),
    "a dataclass's equality": (RECORD, "(r == R(1.0))", "r.v = 5.0"),
    "a copy": ("", "copy.copy(a).v", SET_A),
    "a deep copy": ("", "copy.deepcopy(d)['v']", SET_D),
    "a weak reference": ("r = weakref.ref(a)", "r().v", SET_A),
    "reloaded code": ("def f(): return 1", "f()", "f.__code__ = (lambda: 5).__code__"),
    "a partial": ("f = functools.partial(lambda o: o.v, a)", "f()", SET_A),
    "a default": ("def f(o=a): return o.v", "f()", SET_A),
    "a new default": ("def f(v=1): return v", "f()", "f.__defaults__ = (5,)"),
    "a closure": (CLOSURE + "f = make(a)", "f()", SET_A),
    "a wrapped closure": (CLOSURE + "f = torch.no_grad()(make(a))", "f()", SET_A),
    "a generator function": ("def f(): yield a.v", "sum(f())", SET_A),
    "a context manager": (
        "@contextlib.contextmanager\ndef f(): yield a.v",
        "with f() as v:\n return x * v",
        SET_A,
    ),
    "single dispatch": (
        "f = functools.singledispatch(abs); f.register(int, lambda _: a.v)",
        "f(1)",
        SET_A,
    ),
    "a cached getter": ("get = functools.cache(lambda: a); get()", "get().v", SET_A),
    "a getter cached by the body": (
        "@functools.cache\ndef get(): return types.SimpleNamespace(v=1)",
        "get().v",
        "get().v = 5",
    ),
    "a cleared cache": (
        "get = functools.lru_cache(lambda: a.v); get()",
        "get()",
        SET_A + "; get.cache_clear()",
    ),
    "a global called vars": ("vars = d", "vars['v']", SET_D),
    "a shadowed builtin": ("", "abs(-2)", "abs = lambda _: 7"),
    "a Python module's variable": ("m = types.ModuleType('m'); m.v = 1", "m.v", "m.v = 5"),
    "a module's hook": (
        CLOSURE + "m = nn.Identity(); m.register_forward_hook(make(a))",
        "m(x)",
        SET_A,
    ),
    "a tensor's hook": (WEIGHT + "w.register_hook(lambda g: g * a.v)", GRADIENT, SET_A),
    "a flag for a callback": (CALLBACK, MANAGED.format("a.v = 3.0", ""), SET_A),
    "a global that the body makes": ("", "global made\nmade = 1\nreturn x", "del made"),
    "setattr": ("", "setattr(a, 'v', 1.0)\nreturn x", SET_A),
    "a sum of lengths": ("", "a.v += x.numel()\nreturn x", ""),
    "a count that is tested": ("", "a.v += 1\nreturn x * (a.v % 2)", ""),
    "a branch that isn't taken": ("", "if a.v > 9:\n return x * time.time()\nreturn x", SET_A),
    "pure libraries": ("", "math.sqrt(np.prod([a.v, 4]))", SET_A),
    "logging and printing": ("log = logging.getLogger()", "log.debug('')\nprint()\nreturn x", ""),
}

NAMED = {
    "`__match_args__`": ("", "match a:\n case Thing(v=v): return x * v"),
    "`lock`": ("lock = threading.Lock()", "with lock:\n return x"),
    "`proxy`": ("proxy = weakref.proxy(a)", "proxy.v"),
    "WeakValueDictionary": ("c = weakref.WeakValueDictionary(k=a)", "c['k'].v"),
    "`local`": ("local = threading.local(); local.v = 1", "local.v"),
    "Event": ("e = threading.Event()", "e.is_set()"),
    "Queue": ("q = queue.Queue()", "q.qsize()"),
    "ThreadPoolExecutor": ("p = ThreadPoolExecutor()", "p.submit(int).result()\np.shutdown()"),
    "ConfigParser": ("c = configparser.ConfigParser()", "len(c.sections())"),
    "`time`": ("", "time.time()"),
    "`now`": ("now = time.perf_counter", "now()"),
    "`datetime`": ("", "datetime.date.today().day"),
    "`uuid`": ("", "import uuid\nreturn x * uuid.uuid4().version"),
    "`os`": ("", "int(os.getenv('NO_SUCH_VARIABLE', 1))"),
    "Environ": ("environ = os.environ", "('NO_SUCH_VARIABLE' in environ)"),
    "`open`": ("name = os.devnull", "with open(name) as f:\n return x * len(f.read())"),
    "Path": ("path = pathlib.Path(os.devnull)", "len(path.read_text())"),
    "`file`": ("file = io.StringIO()", "file.write('step')"),
    "`torch.save`": ("", "torch.save(1, io.BytesIO())\nreturn x"),
    "`numpy.loadtxt`": ("", "np.loadtxt(['1']).item()"),
    "`torch.initial_seed`": ("", "torch.initial_seed() % 7"),
    "`random`": ("", "np.random.default_rng().random()"),
    "`system`": ("system = random.SystemRandom()", "system.random()"),
    "`long_list`": ("long_list = [1] * 300", "long_list[0]"),
    "`vocabulary`": ("vocabulary = dict.fromkeys(range(300), 1)", "vocabulary[0]"),
    "`weights`": ("weights = np.ones(300)", "float(weights[0])"),
    "`numbers`": ("numbers = array.array('d', [1])", "numbers[0]"),
    "`buffer`": ("buffer = bytearray(1)", "buffer[0]"),
    "`get`": ("get = operator.attrgetter('v')", "get(a)"),
    "`attrgetter`": ("", "operator.attrgetter('v')(a)"),
    "`__dict__`": ("s = [a]", "s[0].__dict__['v']"),
    "`globals`": ("", "globals()['a'].v"),
    "`eval`": ("", "eval('a.v')"),
    "`storage_offset`": ("", "x.storage_offset()"),
    "closure of `make.<locals>": (
        CLOSURE + "f = functools.singledispatch(abs); f.register(int, make(a))",
        "f(1)",
    ),
    "logs in `v`": ("", "a.v += 1\nreturn x"),
    "logs in `steps`": ("steps = 0", "global steps\nsteps += 1\nreturn x"),
    "logs in `d`": ("", "d['v'] += 1\nreturn x"),
    "logs in `calls`": ("class C: calls = 0", "C.calls += 1\nreturn x"),
    "logs in `seen`": ("m = nn.Identity(); m.seen = 0", "m.seen += 1\nreturn m(x)"),
    "logs in `sizes`": ("sizes = []", "sizes.append(x.numel())\nreturn x"),
    "logs in `recent`": ("recent = collections.deque([1], 1)", "recent.append(1)\nreturn x"),
    "`v` .*callback": (CALLBACK, MANAGED.format("", "a.v = 3.0")),
    "switch": ("", "torch.set_grad_enabled(False)\nreturn x"),
}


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
        for source in ("", "", change, ""):
            exec(source, scope)
            seen.append((float(function(torch.ones(()))), scope["a"].v, "made" in scope))
        return seen

    assert run(leanstep.trace) == run(lambda function: function)


@pytest.mark.parametrize("name", NAMED)
def test_it_is_named_at_capture(name):
    with pytest.warns(RuntimeWarning, match=f"trace: .*{name}") as caught:
        leanstep.trace(build(*NAMED[name])["body"])(torch.ones(()))
    assert {warning.filename for warning in caught} == {__file__}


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


def test_an_attribute_of_a_tensor_that_is_passed_in():
    x = torch.ones(())
    x.gain = 5.0
    with pytest.warns(RuntimeWarning, match="`gain`"):
        leanstep.trace(lambda x: x * getattr(x, "gain", 1))(x)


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
    with pytest.warns(RuntimeWarning, match="debugger"):
        leanstep.trace(build("from sys import settrace", "settrace(None)\nreturn x")["body"])(1)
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
