"""Ordinary Python that a traced body follows.


A pattern is three pieces of source: a setup, the body of `def body(x)`, and a change that is made
between calls. A body of one line is an expression, by which `x` is multiplied.
"""

PRELUDE = """
import argparse, array, collections, configparser, contextlib, contextvars, copy, dataclasses
import datetime, enum, functools, io, itertools, logging, math, operator, os, pathlib, queue
import pprint, random, string, sys, threading, time, types, typing, weakref
from concurrent.futures import ThreadPoolExecutor
import numpy as np, torch, torch.nn.functional as F, leanstep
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

SPACE, SET_N = "n = types.SimpleNamespace(v=1.0)", "n.v = 55.0"
NESTED = "b = Thing(); b.a = a"
STATE, GROW = "t = torch.ones(2)", "t.data = torch.ones(5)"
LOG = "log = logging.getLogger('pattern')"
ATTENTION = "q = torch.randn(1, 1, 64, 8, generator=torch.Generator().manual_seed(0)).bfloat16()"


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

FOLLOWED |= {  # What C code reads of an object.
    "format": ("", "float('{0.v}'.format(a))", SET_A),
    "format, by a variable": ("text = '{0.a.v}'\n" + NESTED, "float(text.format(b))", SET_A),
    "format, over lines": ("", "y = '{o.v}'.format(\n o=a)\nreturn x * float(y)", SET_A),
    "format, bound": ("f = '{0.v}'.format", "float(f(a))", SET_A),
    "format, handed on": ("", "float(*map('{0.v}'.format, [a]))", SET_A),
    "format of a result": ("def f(): return a", "float('{0.v}'.format(f()))", SET_A),
    "format of a choice": ("", "float('{0.v}'.format(a if d else d))", SET_A),
    "format of an item": ("s = {'k': a}", "float('{k.v}'.format_map(s))", SET_A),
    "format of a class": ("Thing.w = 1", "float('{0.w}'.format(a))", "Thing.w = 5"),
    "format of a module": ("m = nn.ReLU(); m.a = a", "float('{0.a.v}'.format(m))", SET_A),
    "format of the locals": ("", "o = a\nreturn x * float('{o.v}'.format(**locals()))", SET_A),
    "format of a context variable": (
        "c = contextvars.ContextVar('c'); c.set(a)",
        "float('{0.v}'.format(c.get()))",
        SET_A,
    ),
    "format of a library": ("", "len('{0.pi}'.format(math))", "patch.setattr(math, 'pi', 3)"),
    "a class's name": ("", "len(Thing.__name__)", "Thing.__name__ = 'T'"),
    "a record of an array": (
        "s = np.ones(1, [('v', 'f')]); r = s[0]",
        "float(r['v'])",
        "s['v'] = 5",
    ),
    "a formatter": ("", "float(string.Formatter().format('{0.v}', a))", SET_A),
    "str of a namespace": (SPACE, "len(str(n))", SET_N),
    "an f-string of a namespace": (SPACE, "len(f'{[n]}')", SET_N),
    "% of a namespace": (SPACE, "len('%r' % n)", SET_N),
    "str, handed on": (SPACE, "len(*map(str, [n]))", SET_N),
    "a namespace's equality": (SPACE, "(n == types.SimpleNamespace(v=1))", SET_N),
    "pprint": (SPACE, "len(pprint.pformat(n))", SET_N),
    "repr of parsed arguments": ("n = argparse.Namespace(v=1.0)", "len(repr(n))", SET_N),
    "asdict with slots": (
        "r = dataclasses.make_dataclass('R', ['v'], slots=True)(1)",
        "sum(dataclasses.asdict(r).values())",
        "r.v = 5",
    ),
    "a copy's values": ("", "sum(vars(copy.copy(a)).values())", SET_A),
    "a copy of a module": ("m = nn.LeakyReLU(0.5)", "copy.copy(m)(-x)", "m.negative_slope = 2.0"),
    "attrgetter": (NESTED, "operator.attrgetter('a.v')(b)", SET_A),
    "a kept attrgetter": ("get = operator.attrgetter('v')", "get(a)", SET_A),
    "methodcaller": (method("f"), "operator.methodcaller('f')(c)", "C.f = lambda _: 7"),
    "getattr, handed on": (NESTED, "functools.reduce(getattr, 'a.v'.split('.'), b)", SET_A),
    "getattr, renamed": ("get = functools.partial(getattr, a)", "get('v')", SET_A),
    "vars, handed on": ("", "sum(next(map(vars, [a])).values())", SET_A),
    "__getattribute__": ("", "object.__getattribute__(a, 'v')", SET_A),
    "__dict__ of an item": ("s = [a]", "s[0].__dict__['v']", SET_A),
    "dir": ("", "len(dir(a))", "a.w = 1"),
    "match": ("", "match a:\n case Thing(v=v): return x * v", SET_A),
    "match, absent": ("", "match a:\n case Thing(w=w): return x * w\nreturn x", "a.w = 5"),
    "match, by position": (RECORD, "match r:\n case R(v): return x * v", "r.v = 5.0"),
}

FOLLOWED |= {  # Containers, and the standard library's objects.
    "a long list": ("s = [1] * 300", "s[7]", "s[7] = 5"),
    "an object in a long list": ("s = [a] * 300", "s[7].v", SET_A),
    "a long dict": ("s = dict.fromkeys(range(300), 1)", "s[7]", "s[7] = 5"),
    "a long dict that it changes": ("s = dict.fromkeys(range(300), 1)", "s.popitem()[0]", ""),
    "a long array": ("s = np.ones(300)", "float(s[7])", "s[7] = 5"),
    "an array's shape": ("s = np.ones(4)", "len(s)", "s.shape = 2, 2"),
    "array.array": ("s = array.array('d', [1])", "s[0]", "s[0] = 5"),
    "a bytearray": ("s = bytearray(1)", "s[0]", "s[0] = 5"),
    "a dict's order": ("d['w'] = 5.0", "next(iter(d.values()))", "d['v'] = d.pop('v')"),
    "the sign of zero": ("a.v = 0.0", "math.copysign(1, a.v)", "a.v = -0.0"),
    "a proxy": ("p = weakref.proxy(a)", "p.v", SET_A),
    "a weak dictionary": ("c = weakref.WeakValueDictionary(k=a)", "c['k'].v", SET_A),
    "a thread's variable": ("c = threading.local(); c.v = 1", "c.v", "c.v = 5"),
    "an event": ("e = threading.Event()", "e.is_set()", "e.set()"),
    "a configuration": (
        "c = configparser.ConfigParser()",
        "len(c.sections())",
        "c.add_section('s')",
    ),
    "getenv": ("", "int(os.getenv('PATTERN', 1))", "os.environ['PATTERN'] = '5'"),
    "environ": ("e = os.environ", "int(e.get('PATTERN', 1))", "e['PATTERN'] = '5'"),
    "a constant of Python's": ("", "a.v * sys.float_info.radix * (sys.version_info > (3,))", SET_A),
    "import_module": (
        "import importlib",
        "importlib.import_module('math').pi",
        "patch.setattr(math, 'pi', 3)",
    ),
    "a method that a class gains": ("", "(2 if a else 3)", "Thing.__bool__ = lambda _: False"),
    "a default dict's factory": (
        "c = collections.defaultdict(int)",
        "c.pop(0, c[0])",
        "c.default_factory = lambda: 5",
    ),
    "sys.argv": ("", "len(sys.argv)", "patch.setattr(sys, 'argv', [''] * 99)"),
    "a dispatched closure": (
        CLOSURE + "f = functools.singledispatch(abs); f.register(int, make(a))",
        "f(1)",
        SET_A,
    ),
    "a count that is an index": (
        "a.i = 0; a.t = torch.zeros(9)",
        "a.i += 1\na.t[a.i] += 1\nreturn a.t.max()",
        "",
    ),
    "a count that is formatted": ("", "a.v += 1\nreturn x * float('{0.v}'.format(a))", ""),
}

FOLLOWED |= {  # Tensors, and the state of torch, NumPy and logging.
    "a tensor's length": (STATE, "len(t)", GROW),
    "a tensor's size": (STATE, "t.size(0) * torch.numel(t)", GROW),
    "a tensor's dtype": (STATE, "t.element_size()", "t.data = t.double()"),
    "a tensor that lends its dtype": (STATE, "x.to(t).element_size()", "t.data = t.double()"),
    "a tensor that lends its shape": (STATE, "x.expand_as(t).sum()", GROW),
    "a tensor's offset": (STATE, "t.storage_offset()", "t.data = torch.ones(5)[3:]"),
    "a plain tensor's requires_grad": (STATE, "t.requires_grad", "t.requires_grad_()"),
    "shared memory": (STATE + "; u = t.clone()", "t.is_set_to(u)", "u.data = t"),
    "determinism": (
        "",
        "torch.are_deterministic_algorithms_enabled()",
        "torch.use_deterministic_algorithms(True)",
    ),
    "a backend's flag": (
        "",
        "torch.backends.cudnn.allow_tf32",
        "patch.setattr(torch.backends.cudnn, 'allow_tf32', False)",
    ),
    "a backend's option": (
        "",
        "torch.backends.cuda.matmul.allow_fp16_accumulation",
        "torch.backends.cuda.matmul.allow_fp16_accumulation = True",
    ),
    "a backend under another name": (
        "",
        "m = torch.backends.cuda.matmul\nreturn x * m.allow_fp16_accumulation",
        "torch.backends.cuda.matmul.allow_fp16_accumulation = True",
    ),
    "a getter in C": ("", "torch.is_anomaly_enabled()", "torch.set_anomaly_enabled(True)"),
    "a getter in Python": ("", "torch.is_warn_always_enabled()", "torch.set_warn_always(True)"),
    "the choice of attention": (
        ATTENTION,
        "F.scaled_dot_product_attention(q, q, q).double().sum()",
        "torch.backends.cuda.enable_flash_sdp(False)",
    ),
    "NumPy's errors": ("", "len(np.geterr()['over'])", "np.seterr(over='ignore')"),
    "an error that NumPy raises": (
        "",
        "try: return x * bool(np.float64(1e-300) ** 2)\nexcept FloatingPointError: return -x",
        "np.seterr(under='raise')",
    ),
    "a log level": (LOG, "log.isEnabledFor(5)", "log.setLevel(5)"),
    "a fetched logger's level": (LOG, "logging.getLogger('pattern').level", "log.setLevel(5)"),
    "an inherited log level": (LOG, "log.getChild('c').getEffectiveLevel()", "log.setLevel(5)"),
    "a function of torch's": ("", "F.relu(x)", "patch.setattr(F, 'relu', lambda _: a.v + 1)"),
    "a function under a layer": (
        "m = nn.ReLU()",
        "m(x)",
        "patch.setattr(F, 'relu', lambda x, inplace: -x)",
    ),
    "a layer's method": (
        "m = nn.ReLU()",
        "m(x)",
        "patch.setattr(nn.ReLU, 'forward', lambda *_: 7)",
    ),
    "a tensor's method": ("", "x.sin()", "patch.setattr(torch.Tensor, 'sin', lambda _: 7)"),
    "a tensor's operator": ("", "(x - 3)", "patch.setattr(torch.Tensor, '__sub__', lambda *_: 7)"),
    "a function of NumPy's": ("", "float(np.cbrt(8))", "patch.setattr(np, 'cbrt', abs)"),
    "a library under another name": (
        "def f(xp): return xp.cbrt(8)",
        "float(f(np))",
        "patch.setattr(np, 'cbrt', abs)",
    ),
    "a builtin": ("", "len(bin(8))", "patch.setattr('builtins.bin', hex)"),
}
