"""Runs GPTQ's rounding kernel on a GPU, with a stream for each block of rows that is being rounded."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, NoReturn

import torch
from torch import Tensor

from lazyckpt.engine.gpu.backend import Gpu, Stream
from lazyckpt.engine.gpu.proving import Proofs, same_bytes
from lazyckpt.graph.cpu import run_kernel
from lazyckpt.storage import log

KERNEL = "gptq.round_tile"
_RESULTS = 3  # The kernel's last arguments.


class UntrustedError(Exception):
    """Raised when the GPU's kernel has failed, so that the CPU rounds the block instead."""


class GpuRounding:
    """The streams on which `threads` threads round. The kernel is compared with the CPU's on each kind of tile."""

    def __init__(self, gpu: Gpu, threads: int, *, required: bool) -> None:
        self._gpu = gpu
        self.device: torch.device = gpu.device
        self._proofs = Proofs(required=required)
        self._streams: SimpleQueue[Stream] = SimpleQueue()
        for _ in range(threads):
            self._streams.put(gpu.stream())

    @property
    def is_trusted(self) -> bool:
        return self._proofs.fault is None

    @contextmanager
    def own_stream(self) -> Iterator[Stream]:
        """Gives this thread's work a stream to itself. Tensors from other streams must be complete by now."""
        stream = self._streams.get()
        try:
            with stream.current():
                yield stream
        finally:
            stream.record().synchronize()
            self._streams.put(stream)

    def round_tile(self, stream: Stream, arguments: Sequence[Any], on_host: Callable[[], Sequence[Any]]) -> None:
        """Queues the kernel. `on_host` gives the same arguments for the CPU's, if that has to run too."""
        kind = tuple(each.shape if isinstance(each, Tensor) else each for each in arguments)
        with self._proofs.turn(kind) as is_unproven:
            if is_unproven and self.is_trusted:
                self._prove(stream, arguments, on_host())
                self._proofs.record(kind)
            elif self.is_trusted:
                stream.launch(KERNEL, arguments)
            else:
                raise UntrustedError

    def _prove(self, stream: Stream, arguments: Sequence[Any], on_host: Sequence[Any]) -> None:
        try:
            stream.launch(KERNEL, arguments)
            found = [result.cpu().numpy() for result in arguments[-_RESULTS:]]
        except Exception as error:  # Triton's compiler and loader can raise anything.
            self._give_up(f"{self._gpu.label} failed in {KERNEL}", error)
        run_kernel(KERNEL, *on_host)
        if not all(map(same_bytes, found, on_host[-_RESULTS:])):
            self._give_up(f"{self._gpu.label} did not give the CPU's bytes in {KERNEL}")

    def _give_up(self, fault: str, cause: Exception | None = None) -> NoReturn:
        self._proofs.give_up(fault, cause)
        log.warn(f"{self._proofs.fault}")
        raise UntrustedError
