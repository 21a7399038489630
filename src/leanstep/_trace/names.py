"""The names on each line of a function, and what the line does with them."""

import enum
import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType

from leanstep._trace.bytecode import LOADS, Bytecode, Path


class Reach(enum.IntEnum):
    """How much of a value C code may read, with no line of Python naming an attribute."""

    TEXT = enum.auto()  # as `str` and `==` do: a `SimpleNamespace` shows all that it holds
    DICT = enum.auto()  # as `vars` does
    ATTRIBUTES = enum.auto()  # as `getattr` does: those of its classes too
    EVERYTHING = enum.auto()  # as `"{0.a.b}".format` does


#: The builtins and methods of Python's that read attributes by themselves.
READERS = {
    **dict.fromkeys(("str", "repr", "ascii", "index", "count", "__str__", "__repr__"), Reach.TEXT),
    **dict.fromkeys(("eq", "ne", "contains", "__eq__", "__ne__"), Reach.TEXT),
    "vars": Reach.DICT,
    **dict.fromkeys(("dir", "__dir__", "__getattribute__"), Reach.ATTRIBUTES),
    **dict.fromkeys(("__getstate__", "__reduce__", "__reduce_ex__"), Reach.ATTRIBUTES),
    **dict.fromkeys(("format", "format_map"), Reach.EVERYTHING),
}
_COMPARING = ("FORMAT_VALUE", "COMPARE_OP", "CONTAINS_OP")
_FIELD_WITH_A_DOT = re.compile(r"\{[^{}:]*\.")

_ADDING = ("append", "appendleft", "extend", "write", "writelines", "flush")
_LOGGING = ("print", "debug", "info", "warning", "warn", "error", "exception", "critical", "log")
_WRITING = ("a", "at", "ab", "w", "wt")
# What a log's entry may call: these change nothing, and so can't pass a value on to the graph.
_HARMLESS = frozenset(
    (
        *("time", "perf_counter", "monotonic", "process_time", "now", "strftime", "isoformat"),
        *("time_ns", "perf_counter_ns", "monotonic_ns", "getpid", "get_ident", "total_seconds"),
        *("len", "str", "repr", "format", "round", "int", "float", "tuple", "list", "type"),
        *("size", "numel", "dim", "detach"),
    )
)


@dataclass
class Names:
    """What some code loads or stores.

    Attributes:
        variables: The global ones.
        attributes: Those read from any object, or written to it.
        methods: Attributes that are called.
        probed: Attributes whose absence matters, with no `AttributeError` to show that.
        stored: What is assigned.
        filled: What has an item assigned or added.
        used: Names and strings, but for those in `counted`, and `is` if objects are told apart.
        counted: What is only added to, as in `calls += 1` or `log.append(x)`.
        fed: The used names whose values may come to the graph, and don't end in a log.
        paths: Each variable that is loaded, local ones too, with the attributes read from it.
        imports: Each imported module's name, the variable that gets it, and what is taken from it.
        logs: What is called to make an entry in a log, and may turn out to be something else.
            Each line of an entry has an empty path.
        exposed: Values that are handed to C code which reads attributes.
        passed: Values that take part in a call.
        readers: Those of `READERS` that are handed on, to be called elsewhere.
        tested: What is called without arguments, for a result that may be None or false.
    """

    variables: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    methods: set[str] = field(default_factory=set)
    probed: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)
    filled: set[str] = field(default_factory=set)
    used: set[str] = field(default_factory=set)
    counted: set[str] = field(default_factory=set)
    fed: set[str] = field(default_factory=set)
    paths: set[Path] = field(default_factory=set)
    imports: set[tuple[str, str, str]] = field(default_factory=set)
    logs: set[Path] = field(default_factory=set)
    exposed: set[tuple[Path, Reach]] = field(default_factory=set)
    passed: set[Path] = field(default_factory=set)
    readers: set[str] = field(default_factory=set)
    tested: set[str] = field(default_factory=set)

    def update(self, other: "Names") -> None:
        for role, names in vars(other).items():
            getattr(self, role).update(names)


@functools.lru_cache(maxsize=1024)
def names_by_line(code: CodeType) -> dict[int | None, Names]:
    return _Reader(code).lines


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> Names:
    """Return the names on all of a function's lines, those of its inner functions included."""
    names = Names()
    inner = [names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    for part in (*names_by_line(code).values(), *inner):
        names.update(part)
    return names


class _Reader(Bytecode):
    def __init__(self, code: CodeType) -> None:
        super().__init__(code)
        self.lines: dict[int | None, Names] = defaultdict(Names)
        self._function, self._called = code.co_name, set(self.callees.values())
        self._counted: set[int] = set()
        self._logged: set[int] = set()
        for index, step in enumerate(self.steps):
            if step.operation == "CALL":
                self._note_call(index)
            elif step.operation in _COMPARING or step[:2] == ("BINARY_OP", "%"):
                self._expose(index, Reach.TEXT)
            elif step[:2] == ("LOAD_ATTR", "__dict__"):
                self._expose(index, Reach.DICT)
            elif step[:2] == ("BINARY_OP", "+=") and self.steps[index - 1][0] == "LOAD_CONST":
                self._note_count(index)
            elif step.operation == "STORE_SUBSCR":
                container = self.expression(index - 1).start - 1
                self.lines[step.line].filled.update(self._names_in(self.expression(container))[-1:])
        self._note_variables_that_are_only_logged()
        for index in range(len(self.steps)):
            self._note_name(index)

    def _names_in(self, steps: range) -> list[str]:
        return [self.steps[i].value for i in steps if self.steps[i].operation in LOADS]

    def _paths_in(self, steps: range) -> Iterator[tuple[Names, Path]]:
        return ((self.lines[self.steps[i].line], path) for i in steps if (path := self.path(i)))

    def _is_harmless(self, steps: range) -> bool:
        stores = any(self.steps[i].operation.startswith("STORE") for i in steps)
        return not stores and all(self.callee(i) in _HARMLESS for i in steps if i in self.callees)

    def _expose(self, last: int, reach: Reach) -> None:
        for i in self.expression(last):  # An empty path stands for what a call there returns.
            self.lines[self.steps[i].line].exposed.add((self.path(i), reach))

    def _mark_as_log(self, steps: range) -> None:
        for i in steps:
            self.lines[self.steps[i].line].logs.add(())

    def _spine(self, first: int, end: int) -> list[int]:
        """Return the steps that name `a` and `b` in `a.b[i]`, but not `i`."""
        steps = self.steps
        loads = [i for i in range(first, end) if steps[i].operation in LOADS]
        return loads[:1] + [
            i
            for i in loads[1:]
            if steps[i].operation == "LOAD_ATTR" and self.expression(i).start == first
        ]

    def _note_count(self, add: int) -> None:
        """Note `target += 1`, unless a call takes part in finding the target."""
        store = next(i for i in range(add, len(self.steps)) if "STORE" in self.steps[i].operation)
        first = add
        while first and self.steps[first].before > self.steps[store].after:
            first -= 1
        if not any(i in self.callees for i in range(first, add)):
            target = [add - 2] if self.steps[store].operation == "STORE_ATTR" else []
            self._counted.update(self._spine(first, add), target, [store])

    def _note_call(self, call: int) -> None:
        steps, name, at = self.expression(call), self.callee(call), self.callees[call]
        line, arguments = self.lines[self.steps[call].line], range(at + 1, call)
        texts = [s.value for s in self.steps[at:call] if s[0] == "LOAD_CONST" and type(s[1]) is str]
        for names, path in self._paths_in(steps):
            names.passed.add(path)
        if all(self.steps[i].operation == "PRECALL" for i in arguments) and self._is_tested(call):
            loads = [at] if at < call else self._spine(steps.start, call)[-1:]  # as in `refs[i]()`
            line.tested.update(self.steps[i].value for i in loads)
        if reach := self._reach(call):
            self._expose(call, reach)
        if name in ("getattr", "hasattr"):
            named = self.steps[at + 1 + len(self.path(at + 1))]
            if named.operation == "LOAD_CONST":
                line.probed.add(named.value)
            else:
                line.readers.add(name)
        elif name in ("isinstance", "issubclass") and self._is_harmless(arguments):
            depth = self.steps[call].after + 2  # that of the stack when the classes are begun
            starts = [i for i in arguments if self.steps[i].before == depth]
            self._logged.update(range(max(starts, default=call), call))
        elif name == "open" and not set(texts).isdisjoint(_WRITING) and "r" not in texts:
            self._counted.add(at)
        elif name in (*_ADDING, *_LOGGING) and self.steps[call + 1].operation == "POP_TOP":
            receiver = range(steps.start, at)
            self._mark_as_log(steps)
            if name in _ADDING and not any(i in self.callees for i in receiver):
                self._counted.update(self._spine(steps.start, at))
                line.filled.update(self._names_in(receiver)[-1:])
            first = next((i for i in steps if self.path(i)), at)
            if self._is_harmless(arguments) and first + len(self.path(first)) == at + 1:
                self._logged.update(steps)
                line.logs.add(self.path(first))

    def _is_tested(self, index: int) -> bool:
        """Tell whether a step's value, or the variable that gets it, is tested for being there."""
        first, *rest = (step for step in self.steps[index + 1 : index + 4] if step[0] != "COPY")
        if first.operation == "STORE_FAST" and self.steps[index].operation == "CALL":
            load = ("LOAD_FAST", first.value)
            return any(self._is_tested(i) for i, step in enumerate(self.steps) if step[:2] == load)
        if first[:2] == ("LOAD_CONST", None):
            return bool(rest) and rest[0].operation in ("IS_OP", "COMPARE_OP")
        return "_IF_" in first.operation or first.operation in ("TO_BOOL", "UNARY_NOT")

    def _reach(self, call: int) -> Reach | None:
        """Return how much the reader that a call makes or is given may read, if there is one."""
        name, at = self.callee(call), self.callees[call]
        if name == "format":
            template = self.steps[at - 1]
            is_plain = template[0] == "LOAD_CONST" and not _FIELD_WITH_A_DOT.search(
                str(template[1])
            )
            if is_plain or self.steps[at].operation != "LOAD_ATTR":
                return Reach.TEXT
        if name in READERS and name != self._function:  # which would only be passing its call on
            return READERS[name]
        given = (i for i in range(at + 1, call) if i not in self._called)
        is_given = any(
            self.steps[i][:2] in (("LOAD_GLOBAL", "str"), ("LOAD_GLOBAL", "repr")) for i in given
        )
        return Reach.TEXT if is_given and name != "isinstance" else None

    def _note_variables_that_are_only_logged(self) -> None:
        """Take `start = time()` for a part of a log's entry, if nothing else uses `start`."""
        for store in reversed(range(1, len(self.steps)) if self._logged else ()):
            if self.steps[store].operation == "STORE_FAST":
                load = ("LOAD_FAST", self.steps[store].value)
                loads = {i for i, step in enumerate(self.steps) if step[:2] == load}
                value = self.expression(store - 1)
                is_simple = self.steps[store - 1].operation not in ("COPY", "FOR_ITER")
                if loads and loads <= self._logged and is_simple and self._is_harmless(value):
                    self._logged.update(value)
                    self._mark_as_log(value)

    def _note_name(self, index: int) -> None:
        operation, name, line, *_ = self.steps[index]
        names = self.lines[line]
        if path := self.path(index):
            names.paths.add(path)
        if operation == "IMPORT_NAME":
            after = self.steps[index + 1]
            variable = after.value if after.operation.startswith("STORE") else ""
            taken = self.steps[index - 1].value or ("",)
            names.imports.update((name, variable, each) for each in taken)
        elif operation in ("IS_OP", "CONTAINS_OP") and self.steps[index - 1][0] != "LOAD_CONST":
            names.used.add("is")
        elif operation == "MATCH_CLASS":
            names.probed.update(self.steps[index - 1].value)
            names.attributes.update(["__match_args__"] if name else [])
        verb, _, place = operation.replace("IMPORT_FROM", "LOAD_ATTR").partition("_")
        is_name = place in ("GLOBAL", "DEREF", "ATTR", "CONST") and isinstance(name, str)
        if not is_name or verb not in ("LOAD", "STORE", "DELETE"):
            return
        (names.counted if index in self._counted else names.used).add(name)
        if verb == "LOAD" and index not in self._counted and index not in self._logged:
            names.fed.add(name)
        if verb != "LOAD":
            names.stored.add(name)
        if place == "CONST" and _FIELD_WITH_A_DOT.search(name):  # It may be given to `format`.
            names.attributes.update(re.findall(r"\.(\w+)", name))
        elif place == "GLOBAL":
            names.variables.add(name)
        elif place == "ATTR":
            (names.methods if index in self._called else names.attributes).add(name)
        is_handed_on = operation in ("LOAD_GLOBAL", "LOAD_ATTR") and index not in self._called
        if is_handed_on and READERS.get(name, Reach.TEXT) > Reach.TEXT:
            names.readers.add(name)
