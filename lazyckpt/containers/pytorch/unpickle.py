"""Reads a pickle as data. Nothing is imported or called: a call that the pickle asks for becomes a `Call`.

Python's own unpickler can be kept from calling, but not from allocating or hashing whatever a file demands.
The instructions are described in https://github.com/python/cpython/blob/main/Lib/pickletools.py
"""

import pickle
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lazyckpt.errors import RefusedError
from lazyckpt.storage.sizes import MIB, format_size

MAX_PICKLE_BYTES = 256 * MIB
_MAX_STACK = 1_000_000  # Picklers empty the stack every thousand items.
_LONGEST_NAME = 1024
_LONGEST_VALUE = MIB


@dataclass(frozen=True, slots=True)
class Global:
    """A pickle's reference to a function, class or constant by its dotted name, which is never imported."""

    name: str


@dataclass(eq=False, slots=True, repr=False)
class Call:
    """A call that a pickle asked for and that was not made: the function, its arguments and its state."""

    name: str
    arguments: tuple[Any, ...]
    state: Any = None
    items: dict[Any, Any] | None = None
    """The items that the pickle set on the object, by key, or by position for a list."""


@dataclass(eq=False, slots=True, repr=False)
class Persistent:
    """A pickle's persistent id, which refers to data outside the pickle. torch uses these for storages."""

    key: Any


class TruncatedPickleError(RefusedError):
    """Raised when the bytes end in the middle of a pickle. Reading more of the file may complete it."""


def refuse_large_pickle(size: int, label: str) -> None:
    if size > MAX_PICKLE_BYTES:
        raise RefusedError(
            f"{label} has a pickle of {format_size(size)}; the limit is {format_size(MAX_PICKLE_BYTES)}. "
            "Save the state dict alone."
        )


def unpickle(data: bytes, label: str) -> tuple[Any, int]:
    """Parses the first pickle in `data` without running code. Returns its value and its length in bytes."""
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


# The instructions that push a value given after its length: the bytes of that length, and a decoder.
_SIZED: dict[bytes, tuple[int, Callable[[bytes], Any]]] = {
    pickle.SHORT_BINUNICODE: (1, _text),
    pickle.BINUNICODE: (4, _text),
    pickle.BINUNICODE8: (8, _text),
    pickle.SHORT_BINSTRING: (1, _old_text),
    pickle.BINSTRING: (4, _old_text),
    pickle.SHORT_BINBYTES: (1, bytes),
    pickle.BINBYTES: (4, bytes),
    pickle.BINBYTES8: (8, bytes),
    pickle.BYTEARRAY8: (8, bytes),
    pickle.LONG1: (1, _integer),
    pickle.LONG4: (4, _integer),
}
_NUMBERS = {
    pickle.BININT1: struct.Struct("B"),
    pickle.BININT2: struct.Struct("<H"),
    pickle.BININT: struct.Struct("<i"),
    pickle.BINFLOAT: struct.Struct(">d"),
}
_CONSTANTS = {pickle.NONE: None, pickle.NEWTRUE: True, pickle.NEWFALSE: False, pickle.EMPTY_TUPLE: ()}
# A set becomes a list, so that nothing is hashed.
_EMPTIES = {pickle.EMPTY_LIST: list, pickle.EMPTY_DICT: dict, pickle.EMPTY_SET: list}
_TUPLE_LENGTHS = {pickle.TUPLE1: 1, pickle.TUPLE2: 2, pickle.TUPLE3: 3}
# The instructions that store to the memo and fetch from it: the bytes of their index.
_PUTS = {pickle.BINPUT: 1, pickle.LONG_BINPUT: 4, pickle.MEMOIZE: 0}
_GETS = {pickle.BINGET: 1, pickle.LONG_BINGET: 4}
_LONG_GET = re.compile(pickle.LONG_BINGET + rb"(?=(...\0))", re.DOTALL)


def _indexes_ever_fetched(data: bytes) -> set[int]:
    """Scans a pickle's bytes for every memo index that a GET opcode might use. It may find too many, never too few.

    The unpickler then memoizes only those objects, which saves most of its memory.
    """
    long_indexes = (int.from_bytes(match[1], "little") for match in _LONG_GET.finditer(data))
    return {*range(256), *long_indexes}


class _Machine:
    """Pickle's stack machine. Raises EOFError, ValueError or LookupError on a damaged program."""

    def __init__(self, data: bytes) -> None:
        self.position = 0
        self._data = data
        self._stack: list[Any] = []
        self._marks: list[int] = []

    def run(self) -> Any:
        """Interprets pickle opcodes up to the first STOP, and returns the value. Rare opcodes go to `_build`."""
        data = self._data
        stack = self._stack
        take = self._take
        wanted = _indexes_ever_fetched(data)
        memo: dict[int, Any] = {}
        memoized = 0
        while True:
            code = data[self.position : self.position + 1]
            if not code:
                raise EOFError
            self.position += 1
            if code in _PUTS:
                index = int.from_bytes(take(_PUTS[code]), "little") if _PUTS[code] else memoized
                memoized += 1
                if index in wanted:
                    memo[index] = stack[-1]
            elif code in _GETS:
                stack.append(memo[int.from_bytes(take(_GETS[code]), "little")])
            elif code in _NUMBERS:
                stack += _NUMBERS[code].unpack(take(_NUMBERS[code].size))
            elif code in _SIZED:
                stack.append(self._sized_value(*_SIZED[code]))
            elif code in _TUPLE_LENGTHS:
                stack.append(tuple(self._pop(_TUPLE_LENGTHS[code])))
            elif code in _CONSTANTS:
                stack.append(_CONSTANTS[code])
            elif code in _EMPTIES:
                stack.append(_EMPTIES[code]())
            elif code == pickle.STOP:
                return stack.pop()
            else:
                self._build(code)
            if len(stack) + len(self._marks) > _MAX_STACK:
                raise ValueError(f"it has more than {_MAX_STACK} values open at once, which is the limit")

    def _sized_value(self, length_bytes: int, decode: Callable[[bytes], Any]) -> Any:
        length = int.from_bytes(self._take(length_bytes), "little")
        if length <= _LONGEST_VALUE:
            return decode(self._take(length))
        self.position += length  # Such as a NumPy array's data, which is never needed.
        return Call("a long value", ())

    def _build(self, code: bytes) -> None:
        stack = self._stack
        match code:
            case pickle.MARK:
                self._marks.append(len(stack))
            case pickle.TUPLE | pickle.FROZENSET:
                stack.append(tuple(self._pop_marked()))
            case pickle.REDUCE | pickle.NEWOBJ:
                stack.append(_call(*self._pop(2)))
            case pickle.BINPERSID:
                stack.append(Persistent(stack.pop()))
            case pickle.SETITEM | pickle.SETITEMS:
                items = self._pop(2) if code == pickle.SETITEM else self._pop_marked()
                _set_items(stack[-1], items)
            case pickle.APPEND | pickle.APPENDS | pickle.ADDITEMS:
                items = self._pop(1) if code == pickle.APPEND else self._pop_marked()
                _append(stack[-1], items)
            case pickle.BUILD:
                state = stack.pop()
                if isinstance(stack[-1], Call):  # Otherwise these are a state dict's attributes.
                    stack[-1].state = state
            case pickle.GLOBAL:
                stack.append(_global(self._line(), self._line()))
            case pickle.STACK_GLOBAL:
                stack.append(_global(*self._pop(2)))
            case pickle.NEWOBJ_EX:
                target, arguments, keywords = self._pop(3)
                stack.append(Call(_name_of(target), (arguments, keywords)))
            case pickle.OBJ:
                target, *arguments = self._pop_marked()
                stack.append(_call(target, tuple(arguments)))
            case pickle.INT:
                stack.append(int(self._line()))
            case pickle.POP:
                stack.pop()
            case pickle.POP_MARK:
                self._pop_marked()
            case pickle.PROTO:
                self._take(1)
            case pickle.FRAME:
                self._take(8)
            case _:
                raise ValueError(f"the instruction {chr(code[0])!a} is not one that torch.save writes")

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
    """Stands in for a call in a pickle: plain data for an OrderedDict or a torch.Size, or else a `Call` record."""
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
