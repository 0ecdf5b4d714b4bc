"""Where a stage's values lie while a run needs them: in memory, or in a file without a name."""

import math
import threading
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np

from lazyckpt.errors import JobError
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Region, extents, runs
from lazyckpt.graph.stored import Stored
from lazyckpt.storage import scratch, system
from lazyckpt.storage.sizes import KIB, format_size
from lazyckpt.storage.source import ByteSource


class StoredStage(Stored):
    """An intermediate tensor that has been computed, and is read back from memory or a scratch file."""

    __slots__ = ()

    # Scratch files are copied from, not mapped, and are used when memory is short. A small
    # buffer stays in the processor's cache and leaves the room to the chunks.
    gather_bytes = 512 * KIB


class ScratchArray:
    """A thread-safe temporary array for an intermediate tensor, in memory or on disk. It starts as zeros."""

    def __init__(self, node: Node, label: str, *, on_disk: bool) -> None:
        self._bytes: _ScratchBytes
        if on_disk:
            self._bytes = _DiskBytes(label, node.nbytes)
        else:
            self._bytes = _MemoryBytes(label, node.nbytes)
        self.shape = node.shape
        self.stored = StoredStage(self._bytes, 0, node.shape, node.dtype)
        """The array as a `Stored` node, for a device to read."""

    def read(self, region: Region) -> HostArray:
        self._require_inside(region)
        values = np.empty(extents(region), self.stored.dtype.carrier)
        if values.size:
            self.stored.read_into(region, values)
        return values

    def write(self, region: Region, values: HostArray) -> None:
        self._require_inside(region)
        dtype = self.stored.dtype
        if values.shape != extents(region) or values.dtype != dtype.carrier:
            raise TypeError(
                f"{self._bytes.label} promised {dtype}{extents(region)} and gave {values.dtype}{values.shape}"
            )
        if not math.prod(values.shape):
            return
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
        for start, length in runs(region, self.shape):
            size = length * dtype.itemsize
            self._bytes.write(start * dtype.itemsize, data[:size])
            data = data[size:]

    def close(self) -> None:
        """Frees the memory or disk at once, whoever still refers to the array."""
        self._bytes.close()

    def _require_inside(self, region: Region) -> None:
        for (start, stop), extent in zip(region, self.shape, strict=True):
            if not 0 <= start <= stop <= extent:
                raise IndexError(f"{region} is outside {self._bytes.label}, of shape {self.shape}")


class _ScratchBytes(ByteSource):
    def __init__(self, label: str, size: int) -> None:
        self.label = label
        self.size = size

    @property
    def identity(self) -> str:
        return self.label

    @abstractmethod
    def write(self, offset: int, data: memoryview) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class _MemoryBytes(_ScratchBytes):
    def __init__(self, label: str, size: int) -> None:
        super().__init__(label, size)
        self._data = system.untouched_buffer(size).data

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self._data[offset : offset + len(buffer)]

    @contextmanager
    def window(self, offset: int, length: int) -> Iterator[memoryview | None]:
        yield self._data[offset : offset + length].toreadonly()

    def write(self, offset: int, data: memoryview) -> None:
        self._data[offset : offset + len(data)] = data

    def close(self) -> None:
        self._data.release()


class _DiskBytes(_ScratchBytes):
    """Bytes in a scratch file. It is never mapped, since mapped pages count towards the process's memory."""

    def __init__(self, label: str, size: int) -> None:
        super().__init__(label, size)
        self._folder = scratch.scratch_root()
        # After a failure the file is closed while threads may still use it. The lock keeps them
        # from reaching a descriptor that has since been given to another file.
        self._lock = threading.Lock()
        with self._explaining_errors():
            free = scratch.free_bytes()
            if free < size:
                raise OSError(0, f"only {format_size(free)} is free")
            self._file: IO[bytes] = scratch.scratch_file()
            self._file.truncate(size)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with self._lock, self._explaining_errors():
            if not system.read_at(self._file.fileno(), offset, buffer):
                raise OSError(0, "its file was cut short")

    def write(self, offset: int, data: memoryview) -> None:
        with self._lock, self._explaining_errors():
            system.write_at(self._file.fileno(), offset, data)

    def close(self) -> None:
        with self._lock:
            self._file.close()

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise JobError(
                f"Cannot keep {self.label} ({format_size(self.size)}) in {self._folder}: {error.strerror}. "
                "Free some space, set HF_ASSETS_CACHE to another disk, or raise max_memory (--max-memory)."
            ) from error
