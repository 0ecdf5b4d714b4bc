"""Chooses whether the CPU or GPUs compute a job."""

import importlib.util
import re
from collections.abc import Sequence

from lazyckpt.engine.budget import Limits, make_budget
from lazyckpt.engine.census import ProducerCensus
from lazyckpt.engine.cpu import CpuExecutor
from lazyckpt.engine.gpu.backend import Gpu, UnusableError
from lazyckpt.engine.gpu.memory import HostBudget, make_gpu_budget
from lazyckpt.engine.gpu.routing import Workload
from lazyckpt.engine.schedule import Executor
from lazyckpt.errors import RefusedError, install_command, some
from lazyckpt.storage import system

_CUDA = re.compile(r"cuda(?::([0-9]{1,4}(?:,[0-9]{1,4})*))?")
# A core converts about this many elements in the seconds that torch, a context and Triton need to start.
_ELEMENTS_PER_CORE = 4_000_000_000
_LEAST_FREE = 64 << 20


def choose_executor(census: ProducerCensus, limits: Limits, reserved: int = 0) -> Executor:
    """Chooses the CPU or GPUs for a job, and sizes its threads and chunks. `reserved` is the caller's own memory."""
    if limits.device == "cpu":
        return CpuExecutor(census, make_budget(census, limits, reserved), "as requested")
    if limits.device == "auto":
        return _choose_freely(census, limits, reserved)
    indexes = parse_indexes(limits.device)
    try:
        host = HostBudget.settle(census, limits, reserved, len(indexes or [0]))
        return _on_gpus(census, limits, host, _open_gpus(indexes), required=True)
    except UnusableError as obstacle:
        raise RefusedError(
            f"This job cannot run on {limits.device}: {obstacle}. Choose device auto or cpu (--device) to do without."
        ) from obstacle


def parse_indexes(device: str) -> list[int] | None:
    """The GPUs that `cuda:0,1` names, or None for plain `cuda`."""
    match = _CUDA.fullmatch(re.sub(r"\s*,\s*(cuda:)?", ",", device))
    if match is None:
        raise RefusedError(f"Unknown device {device!r}. Choose auto, cpu, cuda, or some GPUs as in cuda:0,1.")
    if not match[1]:
        return None
    return list(dict.fromkeys(map(int, match[1].split(","))))


def _choose_freely(census: ProducerCensus, limits: Limits, reserved: int) -> Executor:
    """Picks GPUs or the CPU for device `auto`. It imports torch only if the job is large enough to gain from a GPU."""
    reason = _reason_to_stay_on_cpu(census, limits)
    if reason is None:
        try:
            host = HostBudget.settle(census, limits, reserved, 1)
        except RefusedError:
            reason = "the memory cap has no room for the GPU's libraries"
        else:
            before = system.resident_bytes()
            try:
                return _on_gpus(census, limits, host, _open_gpus(None), required=False)
            except UnusableError as obstacle:
                reason = f"no GPU is usable: {obstacle}"
            if not limits.whole_process:
                reserved += max(0, system.resident_bytes() - before)
    return CpuExecutor(census, make_budget(census, limits, reserved), reason)


def _reason_to_stay_on_cpu(census: ProducerCensus, limits: Limits) -> str | None:
    if not system.has_gpu_driver():
        return "no GPU was found"
    work = Workload.of(census)
    if not work.elements and work.obstacles:
        return f"there is no GPU kernel for {some(work.obstacles)}"
    if not work.elements:
        return "this job only copies"
    if census.remote:
        return "the network sets the pace, so a GPU would not help"
    cores = system.core_count()
    if work.elements < _ELEMENTS_PER_CORE * min(cores, limits.threads or cores):
        return "the job is too small to repay starting a GPU"
    return None


def _open_gpus(indexes: Sequence[int] | None) -> list[Gpu]:
    for library in ("torch", "triton"):
        if importlib.util.find_spec(library) is None:
            raise UnusableError(f"{library} is not installed ({install_command('gpu')})")
    try:
        from lazyckpt.engine.gpu.cuda import open_gpus

        return open_gpus(indexes)
    except UnusableError:
        raise
    except Exception as error:  # A broken install or driver can raise anything.
        raise UnusableError(f"torch or Triton could not start ({type(error).__name__}: {error})") from error


def _with_free_memory(gpus: Sequence[Gpu], count: int, *, named: bool) -> dict[Gpu, int]:
    """The first `count` GPUs that have room, with their free bytes.

    A full or busy one is passed over, unless the user `named` it.
    """
    usable: dict[Gpu, int] = {}
    for gpu in gpus:
        try:
            free = gpu.free_bytes()
            if free < _LEAST_FREE:
                raise MemoryError(f"{free >> 20}MiB is free")
            usable[gpu] = free
        except (MemoryError, RuntimeError) as error:
            if named or (gpu is gpus[-1] and not usable):
                raise UnusableError(f"{gpu.label} is full or busy ({error})") from error
        if len(usable) == count:
            break
    return usable


def _on_gpus(
    census: ProducerCensus, limits: Limits, host: HostBudget, gpus: Sequence[Gpu], *, required: bool
) -> Executor:
    from lazyckpt.engine.gpu.pipeline import GpuExecutor

    usable = _with_free_memory(gpus, min(host.gpu_count, limits.threads or len(gpus)), named=":" in limits.device)
    gpus = list(usable)
    free = min(usable.values())
    device_cap = min(limits.max_device_memory or free // 2, free)
    budget = make_gpu_budget(census, limits, host.measured(len(gpus)), len(gpus), device_cap)

    work = Workload.of(census)
    models = ", ".join(dict.fromkeys(gpu.model for gpu in gpus))
    reason = f"as requested, {models}" if required else f"the job is large enough for {models}"
    if work.obstacles:
        reason += f"; tensors that need {some(work.obstacles, 8)} stay on the CPU"
    elif not work.elements:
        reason += "; but this job only copies, which the CPU does"
    return GpuExecutor(census, budget, gpus, reason, required=required)
