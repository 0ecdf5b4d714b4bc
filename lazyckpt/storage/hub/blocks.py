"""Serves a run of small reads from a few larger requests."""

from collections import OrderedDict
from collections.abc import Callable

from lazyckpt.storage import system
from lazyckpt.storage.sizes import KIB, MIB

SMALL_READ = 128 * KIB
_BLOCK = MIB
_MOST_BLOCKS = 6
_MOST_COUNTED = 1024
_EXACT_READS = 2
"""How many reads of a block fetch only their own bytes, before the whole block is fetched and cached."""

_Key = tuple[str, int]


class _Block:
    def __init__(self) -> None:
        self.filling = system.fork_safe_lock()
        self.data: memoryview | None = None


class BlockCache:
    """Caches the 1 MiB blocks of remote files that many small reads hit."""

    def __init__(self) -> None:
        self._lock = system.fork_safe_lock()
        self._counts: OrderedDict[_Key, int] = OrderedDict()
        self._blocks: OrderedDict[_Key, _Block] = OrderedDict()

    def read_into(
        self, file: str, size: int, offset: int, buffer: memoryview, fetch: Callable[[int, memoryview], None]
    ) -> None:
        """Fills `buffer` from the cache or through `fetch`. `file` is the cache key of a file of `size` bytes."""
        while buffer:
            number, skip = divmod(offset, _BLOCK)
            piece = buffer[: _BLOCK - skip]
            if block := self._count_read((file, number)):
                with block.filling:
                    if block.data is None:
                        data = memoryview(bytearray(min(_BLOCK, size - number * _BLOCK)))
                        fetch(number * _BLOCK, data)
                        block.data = data
                piece[:] = block.data[skip : skip + len(piece)]
            else:
                fetch(offset, piece)
            offset += len(piece)
            buffer = buffer[len(piece) :]

    def _count_read(self, key: _Key) -> _Block | None:
        """Counts a read of a file block. Returns its cache entry once it is read often enough, and None before."""
        with self._lock:
            if key in self._blocks:
                self._blocks.move_to_end(key)
                return self._blocks[key]
            count = self._counts.pop(key, 0)
            if count < _EXACT_READS:
                self._counts[key] = count + 1
                if len(self._counts) > _MOST_COUNTED:
                    self._counts.popitem(last=False)
                return None
            block = self._blocks[key] = _Block()
            if len(self._blocks) > _MOST_BLOCKS:
                self._blocks.popitem(last=False)
            return block
