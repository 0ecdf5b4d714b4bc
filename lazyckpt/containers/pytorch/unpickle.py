"""Reads a pickle as data. Nothing is imported or called: a call that the pickle asks for becomes a `Call`.

Python's own unpickler can be kept from calling, but not from allocating or hashing whatever a file demands.
"""

import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lazyckpt.errors import RefusedError
from lazyckpt.storage.sizes import MIB, format_size

MAX_PICKLE_BYTES = 256 * MIB
_MAX_STACK = 1_000_000  # Picklers empty the stack every thousand items.
_LONGEST_NAME, _LONGEST_VALUE = 1024, MIB


@dataclass(frozen=True, slots=True)
class Global:
    """A function, class or constant, by its dotted name."""

    name: str


@dataclass(eq=False, slots=True, repr=False)
class Call:
    """An object that was not built, and all that it would have been given."""

    name: str
    arguments: tuple[Any, ...]
    state: Any = None
    items: dict[Any, Any] | None = None
    """What was put into it as into a dictionary, or by position as into a list."""


@dataclass(eq=False, slots=True, repr=False)
class Persistent:
    """Refers to something outside the pickle: for torch, a storage."""

    key: Any


class TruncatedPickleError(RefusedError):
    pass


def refuse_large_pickle(size: int, label: str) -> None:
    if size > MAX_PICKLE_BYTES:
        raise RefusedError(
            f"{label} has a pickle of {format_size(size)}; the limit is {format_size(MAX_PICKLE_BYTES)}. "
            "Save the state dict alone."
        )


def unpickle(data: bytes, label: str) -> tuple[Any, int]:
    """The first pickle in `data`, of protocol 2 to 5, and its length."""
    machine = _Machine(data)
    try:
        return machine.run(), machine.position
    except EOFError:
        raise TruncatedPickleError(f"{label} is truncated: its pickle ends early. Download or copy it again.") from None
    except (ValueError, LookupError) as error:
        problem = error if isinstance(error, ValueError) else "it uses a value that it never made"
        raise RefusedError(f"{label} has a damaged pickle: at byte {machine.position}, {problem}.") from None


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _old_text(data: bytes) -> str:
    return data.decode("utf-8", "replace")


def _integer(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def _by_code(table: dict[bytes, Any]) -> dict[int, Any]:
    return {code[0]: value for code, value in table.items()}


# Values that follow their length, which has this many bytes.
_SIZED: dict[int, tuple[int, Callable[[bytes], Any]]] = _by_code(
    {
        b"\x8c": (1, _text),
        b"X": (4, _text),
        b"\x8d": (8, _text),
        b"U": (1, _old_text),
        b"T": (4, _old_text),
        b"C": (1, bytes),
        b"B": (4, bytes),
        b"\x8e": (8, bytes),
        b"\x96": (8, bytes),
        b"\x8a": (1, _integer),
        b"\x8b": (4, _integer),
    }
)
_NUMBERS: dict[int, struct.Struct] = _by_code(
    {b"K": struct.Struct("B"), b"M": struct.Struct("<H"), b"J": struct.Struct("<i"), b"G": struct.Struct(">d")}
)
_CONSTANTS = _by_code({b"N": None, b"\x88": True, b"\x89": False, b")": ()})
_EMPTIES = _by_code({b"]": list, b"}": dict, b"\x8f": list})  # A set becomes a list, so nothing is hashed.
_PUTS, _GETS = _by_code({b"q": 1, b"r": 4, b"\x94": 0}), _by_code({b"h": 1, b"j": 4})
_TUPLES = _by_code({b"\x85": 1, b"\x86": 2, b"\x87": 3})


class _Machine:
    def __init__(self, data: bytes) -> None:
        self.position = 0
        self._data = data
        self._stack: list[Any] = []
        self._marks: list[int] = []

    def run(self) -> Any:
        data, stack, take = self._data, self._stack, self._take
        # A pickle memoizes everything and fetches little. Keeping only what it might fetch saves most of the memory.
        wanted = {
            *range(256),
            *(int.from_bytes(match[1], "little") for match in re.finditer(rb"(?s)j(?=(...\0))", data)),
        }
        memo: dict[int, Any] = {}
        memoized = 0
        while True:
            if self.position >= len(data):
                raise EOFError
            code = data[self.position]
            self.position += 1
            if code in _PUTS:
                index = int.from_bytes(take(_PUTS[code]), "little") if _PUTS[code] else memoized
                memoized += 1
                if index in wanted:
                    memo[index] = stack[-1]
            elif code in _GETS:
                stack.append(memo[int.from_bytes(take(_GETS[code]), "little")])
            elif code in _NUMBERS:
                stack.append(_NUMBERS[code].unpack(take(_NUMBERS[code].size))[0])
            elif code in _SIZED:
                width, decode = _SIZED[code]
                length = int.from_bytes(take(width), "little")
                if length <= _LONGEST_VALUE:
                    stack.append(decode(take(length)))
                else:  # Such as a NumPy array's data, which is never needed.
                    self.position += length
                    stack.append(Call("a long value", ()))
            elif code in _TUPLES:
                stack.append(tuple(self._pop(_TUPLES[code])))
            elif code in _CONSTANTS:
                stack.append(_CONSTANTS[code])
            elif code in _EMPTIES:
                stack.append(_EMPTIES[code]())
            elif code == ord("."):
                return stack.pop()
            else:
                self._build(chr(code))
            if len(stack) + len(self._marks) > _MAX_STACK:
                raise ValueError(f"it has more than {_MAX_STACK} values open at once, which is the limit")

    def _build(self, code: str) -> None:
        stack = self._stack
        match code:
            case "(":
                self._marks.append(len(stack))
            case "t" | "\x91":
                stack.append(tuple(self._pop_marked()))
            case "R" | "\x81":
                stack.append(_call(*self._pop(2)))
            case "Q":
                stack.append(Persistent(stack.pop()))
            case "s" | "u":
                items = self._pop(2) if code == "s" else self._pop_marked()
                _set_items(stack[-1], items)
            case "a" | "e" | "\x90":
                items = self._pop(1) if code == "a" else self._pop_marked()
                _append(stack[-1], items)
            case "b":
                state = stack.pop()
                if isinstance(stack[-1], Call):  # Otherwise these are a state dict's attributes.
                    stack[-1].state = state
            case "c":
                stack.append(_global(self._line(), self._line()))
            case "\x93":
                stack.append(_global(*self._pop(2)))
            case "\x92":
                target, arguments, keywords = self._pop(3)
                stack.append(Call(_name_of(target), (arguments, keywords)))
            case "o":
                target, *arguments = self._pop_marked()
                stack.append(_call(target, tuple(arguments)))
            case "I":
                stack.append(int(self._line()))
            case "0":
                stack.pop()
            case "1":
                self._pop_marked()
            case "\x80":
                self._take(1)
            case "\x95":
                self._take(8)
            case _:
                raise ValueError(f"the instruction {code!a} is not one that torch.save writes")

    def _take(self, count: int) -> bytes:
        start = self.position
        if start + count > len(self._data):
            raise EOFError
        self.position += count
        return self._data[start : self.position]

    def _line(self) -> str:
        end = self._data.find(b"\n", self.position)
        if end < 0:
            raise EOFError
        return _old_text(self._take(end + 1 - self.position)[:-1])

    def _pop(self, count: int) -> list[Any]:
        if not 0 <= count <= len(self._stack):
            raise IndexError
        start = len(self._stack) - count
        items = self._stack[start:]
        del self._stack[start:]
        return items

    def _pop_marked(self) -> list[Any]:
        return self._pop(len(self._stack) - self._marks.pop())


def _global(module: Any, name: Any) -> Global:
    if not (isinstance(module, str) and isinstance(name, str)) or len(module) + len(name) > _LONGEST_NAME:
        raise ValueError("a class or function has no usable name")
    return Global(f"{module}.{name}")


def _name_of(target: Any) -> str:
    return target.name if isinstance(target, Global) else "an unnamed object"


def _call(target: Any, arguments: Any) -> Any:
    if not isinstance(arguments, tuple):
        raise ValueError("a call's arguments are not a tuple")
    name = _name_of(target)
    if name == "collections.OrderedDict" and not arguments:
        return {}
    if name == "torch.Size" and len(arguments) == 1:
        return arguments[0]
    if name == "collections.OrderedDict" and isinstance(pairs := arguments[0], list):  # As Python 2 wrote it.
        if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
            raise ValueError("a dictionary's items are not pairs")
        result: dict[Any, Any] = {}
        _set_items(result, [item for pair in pairs for item in pair])
        pairs.clear()  # So that a file cannot have one list copied over and over.
        return result
    return Call(name, arguments)


def _items_of(target: Call) -> dict[Any, Any]:
    if target.items is None:
        target.items = {}
    return target.items


def _set_items(target: Any, items: list[Any]) -> None:
    mapping = _items_of(target) if isinstance(target, Call) else target
    if not isinstance(mapping, dict) or len(items) % 2:
        raise ValueError("items are set on something that is not a dictionary")
    for key, value in zip(items[::2], items[1::2], strict=True):
        # Any other key could be made to take for ever to hash, so it counts by identity.
        if not (isinstance(key, str | Call) or (isinstance(key, int) and key.bit_length() < 60)):
            key = Call("a key", (key,))
        if key in mapping:
            raise ValueError(f"the key {key if isinstance(key, str | int) else key.name} appears twice")
        mapping[key] = value


def _append(target: Any, items: list[Any]) -> None:
    if isinstance(target, Call):
        mapping = _items_of(target)
        mapping.update(enumerate(items, start=len(mapping)))
    elif isinstance(target, list):
        target.extend(items)
    else:
        raise ValueError("items are appended to something that is not a list")
