"""A GPU that keeps only the promises of streams and events.

Queued work runs as late as it can: when the host waits for an event that depends on it. Meanwhile any other work that
is free to run may do so, in random order. Memory starts as noise. Kernels run under Triton's interpreter.
"""

import random
import sys
import threading
from collections import deque

import torch

from lazyckpt.engine.gpu.backend import Gpu, Stream
from lazyckpt_kernels.gpu import kernel
from tests.kernels.triton_modes import interpreted


class SimulatedGpu(Gpu):
    model = "Simulated GPU"
    is_started = False

    def __init__(self, index=0, seed=0, memory=1 << 30, ignored_wait=None):
        """`ignored_wait` is the file and line of a wait that does nothing, as if it had been deleted."""
        self.label, self.memory, self.ignored_wait = f"cuda:{index}", memory, ignored_wait
        self.random, self.lock = random.Random(seed), threading.RLock()
        self.streams, self.waits, self.launched = [], set(), []
        self.allocated = self.pinned = self.uploaded = 0
        self.on_queue = lambda name, arguments: None
        self.after_kernel = lambda name, arguments: None
        self._blocks = []

    def free_bytes(self):
        self.is_started = True
        return 1 << 30

    def allocate(self, size):
        if self.allocated + size > self.memory:
            raise MemoryError("simulated")
        self.allocated += size
        self._blocks.append(self._noise(size))
        return self._blocks[-1]

    def pin(self, size):
        self.pinned += size
        return self._noise(size)

    def stream(self):
        self.streams.append(_Stream(self))
        return self.streams[-1]

    def running_model(self, cap):
        raise AssertionError("torch cannot compute on this device; see torch_device.py")

    def holds(self, tensor):
        return any(0 <= tensor.data_ptr() - block.data_ptr() < len(block) for block in self._blocks)

    @property
    def idle(self):
        return not any(callable(item) for stream in self.streams for item in stream.queue)

    def honours_wait(self):
        caller = sys._getframe(2)
        place = caller.f_code.co_filename, caller.f_lineno
        self.waits.add(place)
        return place != self.ignored_wait

    def run_until(self, event):
        while not event.passed:
            with self.lock:
                needed = event.stream
                while (blocker := needed.blocker()) is not None:
                    needed = blocker.stream
                others = [stream for stream in self.streams if stream.queue and stream.blocker() is None]
                if others and not event.passed:
                    (self.random.choice(others) if self.random.random() < 0.3 else needed).step()

    def _noise(self, size):
        return torch.frombuffer(bytearray(self.random.randbytes(4099) * (size // 4099 + 1)), dtype=torch.uint8)[:size]


class _Event:
    def __init__(self, stream):
        self.stream, self.position = stream, stream.done + len(stream.queue)

    @property
    def passed(self):
        return self.stream.done >= self.position

    def synchronize(self):
        if self.stream.gpu.honours_wait():
            self.stream.gpu.run_until(self)


class _Stream(Stream):
    def __init__(self, gpu):
        self.gpu, self.queue, self.done, self.kinds = gpu, deque(), 0, set()

    def copy(self, target, source):
        assert (target.shape, target.dtype) == (source.shape, source.dtype)
        kinds = {(True, False): "upload", (True, True): "compute", (False, True): "download"}
        kind = kinds[self.gpu.holds(target), self.gpu.holds(source)]
        with self.gpu.lock:
            self.kinds.add(kind)
            self.gpu.uploaded += source.nbytes if kind == "upload" else 0
            self.queue.append(lambda: target.copy_(source))

    def launch(self, kernel_name, arguments):
        assert all(self.gpu.holds(item) for item in arguments if isinstance(item, torch.Tensor) and item.numel())

        def work():
            with interpreted():
                kernel(kernel_name)(*arguments)
            self.gpu.after_kernel(kernel_name, arguments)

        with self.gpu.lock:
            self.gpu.on_queue(kernel_name, arguments)
            self.kinds.add("compute")
            self.gpu.launched.append(kernel_name)
            self.queue.append(work)

    def record(self):
        with self.gpu.lock:
            return _Event(self)

    def wait(self, event):
        with self.gpu.lock:
            if self.gpu.honours_wait():
                self.queue.append(event)

    def current(self):
        raise AssertionError("torch cannot compute on this device; see torch_device.py")

    def blocker(self):
        head = self.queue[0] if self.queue else None
        return head if isinstance(head, _Event) and not head.passed else None

    def step(self):
        item = self.queue.popleft()
        try:
            if callable(item):
                item()
        finally:
            self.done += 1
