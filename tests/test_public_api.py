"""A program written against a release keeps working.

tests/data/public-api.jsonl has a line for each signature that has been released. Add to it, and
never take from it. A line that no longer holds on purpose is named in `BREAKS` or `MOVED`.
"""

import inspect
import json
import pkgutil
from pathlib import Path
from types import ModuleType

import leanstep

RELEASED = Path(__file__).parent / "data" / "public-api.jsonl"
Parameter = inspect.Parameter

#: Deliberate breaks: for each name, the released argument and what has taken its place.
BREAKS = {
    # With one default seed, all tables started equal ids with equal rows.
    "leanstep.nn.DynamicEmbedding": {"seed=0": "seed=None"},
    "leanstep.nn.DynamicEmbeddingBag": {"seed=0": "seed=None"},
    "leanstep.distributed.ShardedDynamicEmbedding": {"seed=0": "seed=None"},
    "leanstep.distributed.ShardedDynamicEmbeddingBag": {"seed=0": "seed=None"},
    # It wrote the same file as target="vnni".
    "leanstep.qat.export_onnx": {"signed_weights=False": "target=None"},
}

#: Released names that have gone, and the name that now does the same.
MOVED = {"leanstep.distributed.load": "leanstep.load", "leanstep.distributed.save": "leanstep.save"}


def public_things(module=leanstep):
    """Yield each public name with its object, and likewise the members of our classes."""
    for name in module.__all__:
        thing = getattr(module, name)
        yield f"{module.__name__}.{name}", thing
        if isinstance(thing, ModuleType):
            yield from public_things(thing)
        ours = [c for c in getattr(thing, "__mro__", ()) if c.__module__.startswith("leanstep")]
        for member in sorted({member for cls in ours for member in vars(cls) if member[0] != "_"}):
            yield f"{module.__name__}.{name}.{member}", getattr(thing, member)


def describe(thing):
    """List each parameter as `name`, `name=default`, `*name` or `**name`, or a lone `*`."""
    is_error = isinstance(thing, type) and issubclass(thing, BaseException)
    if is_error or not (inspect.isroutine(thing) or inspect.isclass(thing)):
        return []
    parameters = [
        p.replace(annotation=p.empty, default=p.default if is_simple(p.default) else ...)
        for p in inspect.signature(thing).parameters.values()
        if p.name[0] != "_"
    ]
    words = [str(parameter) for parameter in parameters]
    kinds = [parameter.kind for parameter in parameters]
    if Parameter.KEYWORD_ONLY in kinds and Parameter.VAR_POSITIONAL not in kinds:
        words.insert(kinds.index(Parameter.KEYWORD_ONLY), "*")
    return words


def is_simple(default):
    return default is Parameter.empty or isinstance(default, int | float | str | tuple | None)


def positional(words):
    return words[: next((i for i, word in enumerate(words) if word[0] == "*"), len(words))]


def still_serves(released, current):
    """Every old argument has its name, default and position, and every new one is optional."""
    old, new = set(released) - {"*"}, set(current) - {"*"}
    in_place = positional(current)[: len(positional(released))] == positional(released)
    return in_place and old <= new and all("=" in word or word[0] == "*" for word in new - old)


def released():
    return [json.loads(line) for line in RELEASED.read_text().splitlines()]


def resolve(name):
    return pkgutil.resolve_name(MOVED.get(name, name))


def after_breaks(name, words):
    return [BREAKS.get(name, {}).get(word, word) for word in words]


def test_each_named_break_is_of_something_released():
    had = {(name, word) for name, words in released() for word in words}
    assert {(name, word) for name, words in BREAKS.items() for word in words} <= had


def test_no_released_name_or_argument_has_gone():
    broken = [
        (name, words)
        for name, words in released()
        if not still_serves(after_breaks(name, words), describe(resolve(name)))
    ]
    assert not broken


def test_every_public_signature_is_on_the_list():
    current, known = ([name, describe(thing)] for name, thing in public_things()), released()
    missing = [json.dumps(entry) for entry in current if entry not in known]
    assert not missing, f"Hide these, or add them to {RELEASED.name}:\n" + "\n".join(missing)


def test_the_check_notices_each_kind_of_break():
    old = ["a", "b=1", "*", "c=2"]
    assert still_serves(old, ["a", "b=1", "c=2", "*", "d=3"])
    for new in ("a b=1", "b=1 a * c=2", "a b=5 * c=2", "a * b=1 c=2", "a b=1 * c=2 d"):
        assert not still_serves(old, new.split())
