"""Reads a pickle as data.

`pickle` is not used. The opcodes are replayed here, and every import or call that they ask for
becomes an inert record of the request, so no name in a file can reach any code.
"""

import io
import pickletools
import re
from dataclasses import dataclass, field
from typing import Any

from edge_pulse.containers.spans import CutShortError

MAX_OPCODES = 4_000_000

_LITERALS = re.compile(r"(SHORT_)?(BIN)?(INT|LONG|FLOAT|STRING|UNICODE|BYTES|BYTEARRAY)\d?")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}


@dataclass(frozen=True)
class Name:
    """A class or function that the pickle names."""

    text: str


@dataclass(eq=False, repr=False)
class Record:
    """An object that the pickle would have made by calling `name`."""

    name: str
    args: tuple[Any, ...]
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)

    @property
    def fields(self) -> dict[Any, Any]:
        return self.state if isinstance(self.state, dict) else {}


class Table(dict[Any, Any]):
    """An OrderedDict. That of a torch module lists the submodules in its state."""

    state: Any = None


class Unpickler:
    """Reads consecutive pickles from `data`. Bad ones raise ValueError, LookupError or the like."""

    def __init__(self, data: bytes) -> None:
        self._stream, self._size = io.BytesIO(data), len(data)
        self.persistent_ids: list[Any] = []
        self.long_tuples: list[tuple[Any, ...]] = []  # every one with four items or more

    @property
    def position(self) -> int:
        return self._stream.tell()

    def load(self, max_opcodes: int = MAX_OPCODES) -> Any:
        self._stack: list[Any] = []
        self._marked: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        opcodes = pickletools.genops(self._stream)
        for _ in range(max_opcodes):
            try:
                opcode, argument, _position = next(opcodes)
            except ValueError:
                if self.position >= self._size:
                    raise CutShortError from None
                raise
            if opcode.name == "STOP":
                return self._stack.pop()
            self._replay(opcode.name, argument)
        raise ValueError(f"its pickle has more than {max_opcodes} opcodes")

    def _replay(self, opcode: str, argument: Any) -> None:
        stack = self._stack
        match opcode:
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                self._memo[argument] = stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "MARK":
                self._marked.append(stack)
                self._stack = []
            case "PROTO" | "FRAME" | "READONLY_BUFFER":
                pass
            case "POP" if stack:
                stack.pop()
            case "POP" | "POP_MARK":
                self._since_mark()
            case "SETITEM" | "SETITEMS":
                pairs = self._pop(2) if opcode == "SETITEM" else self._since_mark()
                target = self._stack[-1]
                (target.items if isinstance(target, Record) else target).update(_keyed(pairs))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = self._pop(1) if opcode == "APPEND" else self._since_mark()
                if isinstance(self._stack[-1], list):
                    self._stack[-1].extend(values)
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Record | Table):
                    stack[-1].state = state
            case _:
                value = self._value(opcode, argument)
                self._stack.append(value)

    def _value(self, opcode: str, argument: Any) -> Any:
        match opcode:
            case "NONE" | "NEWTRUE" | "NEWFALSE":
                return _CONSTANTS[opcode]
            case "EMPTY_TUPLE":
                return ()
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(int(opcode[-1])))
            case "TUPLE":
                self.long_tuples.append(tuple(self._since_mark()))
                return self.long_tuples[-1]
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "LIST" | "FROZENSET":
                return self._since_mark()
            case "EMPTY_DICT":
                return {}
            case "DICT":
                return _keyed(self._since_mark())
            case "GLOBAL":
                return Name(argument[:512].replace(" ", "."))
            case "STACK_GLOBAL":
                return Name(".".join(part[:256] for part in self._pop(2)))
            case "REDUCE" | "NEWOBJ":
                return _called(*self._pop(2))
            case "NEWOBJ_EX":
                return _called(*self._pop(3)[:2])
            case "BINPERSID":
                self.persistent_ids.append(self._stack.pop())
                return self.persistent_ids[-1]
        if not _LITERALS.fullmatch(opcode):
            raise ValueError(f"its pickle uses the opcode {opcode}")
        return argument

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _since_mark(self) -> list[Any]:
        values, self._stack = self._stack, self._marked.pop()
        return values


def _keyed(flat: list[Any]) -> dict[Any, Any]:
    # Hashing nested tuples can take for ever, so only simple keys are kept as they are.
    return {
        key if isinstance(key, str | int | float | None) else Record("key", (key,)): value
        for key, value in zip(flat[::2], flat[1::2], strict=True)
    }


def _called(target: Any, args: Any) -> Any:
    if not isinstance(args, tuple):
        raise ValueError("its pickle has a call without arguments")
    name = target.text if isinstance(target, Name) else ""
    if name == "collections.OrderedDict" and not args:
        return Table()
    return Record(name, args)
