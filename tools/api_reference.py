"""Write docs/api.md from the docstrings.

It is strict: a public name without a docstring is an error, unless it overrides a method. So is a
docstring that doesn't parse, or whose `Args` differ from the signature.
"""

import inspect
import logging
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import griffe

import leanstep

PAGE = Path(__file__).parent.parent / "docs" / "api.md"


class _Raise(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        raise ValueError(record.getMessage())


def _is_shown(name: str) -> bool:
    return name != "self" and not name.startswith("_")


def _parameters(thing: Any) -> list[inspect.Parameter]:
    if isinstance(thing, type) and issubclass(thing, BaseException):
        return []
    return [p for p in inspect.signature(thing).parameters.values() if _is_shown(p.name)]


def _signature(thing: Any) -> str:
    def plain(parameter: inspect.Parameter) -> inspect.Parameter:
        default = parameter.default
        if default is not parameter.empty and (len(repr(default)) > 30 or "0x" in repr(default)):
            default = ...
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature(list(map(plain, _parameters(thing))))).replace("Ellipsis", "...")


def _body(name: str, thing: Any) -> Iterator[str]:
    if not thing.__doc__:
        raise ValueError(f"{name} has no docstring.")
    text = inspect.cleandoc(thing.__doc__)
    for section in griffe.Docstring(text).parse("google", warn_missing_types=False):
        kind, value = section.kind.value, section.value
        if kind == "text":
            yield value
        elif kind == "admonition" and ">>>" in value.description:
            yield f"```pycon\n{value.description}\n```"
        elif kind == "admonition":
            yield f"{section.title}: {value.description}"
        elif kind in ("parameters", "attributes"):
            documented = {part.strip("* ") for item in value for part in item.name.split(",")}
            actual = {p.name for p in _parameters(thing)} if kind == "parameters" else documented
            if documented != actual:
                raise ValueError(f"{name}: Args and the signature differ in {documented ^ actual}.")
            yield "\n".join(f"- `{i.name}`: {' '.join(i.description.split())}" for i in value)
        else:
            parts = (f"`{i.annotation}`. " * (kind == "raises") + i.description for i in value)
            yield f"{kind.capitalize()}: {' '.join(' '.join(parts).split())}"


def _entries(module: ModuleType) -> Iterator[str]:
    yield f"## {module.__name__}"
    yield from _body(module.__name__, module)
    members = {name: getattr(module, name) for name in module.__all__}
    for name, thing in members.items():
        if isinstance(thing, ModuleType):
            continue
        yield f"### {name}"
        if not callable(thing):
            yield f"A `{type(thing).__name__}`." + f" `{thing}`" * (type(thing) is tuple)
            continue
        yield f"`{module.__name__}.{name}{_signature(thing)}`"
        yield from _body(name, thing)
        ours = [c for c in getattr(thing, "__mro__", ()) if c.__module__.startswith("leanstep")]
        for cls in ours[:1] + [c for c in ours[1:] if c not in members.values()]:
            for attribute in vars(cls):
                method = getattr(cls, attribute, None)
                is_method = inspect.isroutine(method)
                if attribute[0] == "_" or not (is_method or isinstance(method, property)):
                    continue
                overrides = any(hasattr(base, attribute) for base in cls.__mro__[1:])
                if method.__doc__ or not overrides:
                    yield f"#### `{name}.{attribute}{_signature(method) if is_method else ''}`"
                    yield from _body(f"{name}.{attribute}", method)
    for thing in members.values():
        if isinstance(thing, ModuleType):
            yield from _entries(thing)


def render() -> str:
    """Return the page."""
    logger, strict = logging.getLogger("griffe"), _Raise(logging.WARNING)
    logger.addHandler(strict)
    try:
        head = ["# API reference", "`make api` generates this page from the docstrings."]
        return "\n\n".join([*head, *_entries(leanstep)]) + "\n"
    finally:
        logger.removeHandler(strict)


if __name__ == "__main__":
    PAGE.write_text(render())
