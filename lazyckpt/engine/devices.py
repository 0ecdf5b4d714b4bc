"""Chooses whether the CPU or GPUs compute a job."""

import contextlib
import importlib.util
import re
from collections.abc import Iterator, Sequence

from lazyckpt.engine.budget import MOST_THREADS, Limits, make_budget
from lazyckpt.engine.census import ProducerCensus
from lazyckpt.engine.cpu import CpuExecutor
from lazyckpt.engine.gpu.backend import Gpu, UnusableError
from lazyckpt.engine.gpu.memory import HostBudget, too_little_on_device
from lazyckpt.engine.gpu.routing import Workload
from lazyckpt.engine.schedule import Executor
from lazyckpt.errors import RefusedError, install_command, some
from lazyckpt.storage import log, system

APPLE_GPU = "mps"
_CUDA = re.compile(r"cuda(?::([0-9]{1,4}(?:,[0-9]{1,4})*))?")
_LEAST_FREE = 64 << 20
# A fast core does about this many floating-point operations in the seconds that a GPU and its libraries need to start.
_OPERATIONS_PER_CORE = 1e12


def choose_executor(census: ProducerCensus, limits: Limits, reserved: int = 0) -> Executor:
    """Chooses the CPU or GPUs for a job, and sizes its threads and chunks. `reserved` is the caller's own memory."""
    if limits.device == "cpu":
        return CpuExecutor(census, make_budget(census, limits, reserved), "as requested")
    if limits.device == APPLE_GPU:
        return CpuExecutor(census, make_budget(census, limits, reserved), "Apple's GPU only runs the model")
    if limits.device == "auto":
        return _choose_freely(census, limits, reserved)
    indexes = parse_indexes(limits.device)
    try:
        return _on_gpus(census, limits, HostBudget(census, limits, reserved), indexes, required=True)
    except UnusableError as obstacle:
        raise _cannot_run(limits.device, obstacle) from obstacle


def may_run_model_on_gpu(limits: Limits, operations: float) -> bool:
    """Whether a run of the model with so many floating-point operations will look for a GPU."""
    if limits.device != "auto":
        return limits.device != "cpu"
    return system.has_gpu_driver() and operations > _OPERATIONS_PER_CORE * limits.cores


def gpu_for_model(limits: Limits, needed: int) -> tuple[Gpu, int] | None:
    """The first GPU that has the `needed` bytes for a run of the model, and how many the run may take of it.

    If there is none, `auto` gives None, and any other device is refused. So is a `max_device_memory` that is too low,
    since a cap must not change the results.
    """
    indexes = None if limits.device == "auto" else parse_indexes(limits.device)
    try:
        *earlier, last = _visible_gpus(indexes)
        if limits.max_device_memory and limits.max_device_memory < needed:
            raise _cannot_run("a GPU", too_little_on_device(needed, limits.max_device_memory))
        for gpu in earlier:
            with contextlib.suppress(UnusableError):
                return gpu, _room_for_model(gpu, limits, needed)
        return last, _room_for_model(last, limits, needed)
    except UnusableError as obstacle:
        if limits.device != "auto":
            raise _cannot_run(limits.device, obstacle) from obstacle
        log.inform(f"The model runs on the CPU, since no GPU is usable: {obstacle}.")
        return None


def kernel_obstacle(gpu: Gpu) -> str | None:
    """Why a GPU that runs a model cannot run the kernels too, or None if it can."""
    try:
        _open_gpus(parse_indexes(gpu.label))
    except UnusableError as obstacle:
        return str(obstacle)
    return None


def parse_indexes(device: str) -> list[int] | None:
    """The GPUs that `cuda:0,1` names, or None for plain `cuda`."""
    match = _CUDA.fullmatch(re.sub(r"\s*,\s*(cuda:)?", ",", device))
    if match is None:
        raise RefusedError(f"Unknown device {device!r}. Choose auto, cpu, mps, cuda, or some GPUs as in cuda:0,1.")
    if not match[1]:
        return None
    return list(dict.fromkeys(map(int, match[1].split(","))))


def _cannot_run(device: str, obstacle: UnusableError) -> RefusedError:
    return RefusedError(f"This job cannot run on {device}: {obstacle}. Choose device cpu (--device) to do without.")


def _choose_freely(census: ProducerCensus, limits: Limits, reserved: int) -> Executor:
    """Picks GPUs or the CPU for device `auto`. It imports torch only if the job is sure to gain from a GPU."""
    reason = _reason_to_stay_on_cpu(census, limits)
    if reason is None:
        host = HostBudget(census, limits, reserved)
        try:
            host.require_room_for_everything(min(limits.cores, MOST_THREADS))
            return _on_gpus(census, limits, host, None, required=False)
        except RefusedError:
            reason = "the memory cap has no room for the GPU's libraries"
        except UnusableError as obstacle:
            reason = f"no GPU is usable: {obstacle}"
        reserved = host.reserved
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
    if not work.repays_a_gpu(limits.cores):
        return "the job's arithmetic is too small to repay starting a GPU"
    return None


def _open_gpus(indexes: Sequence[int] | None) -> list[Gpu]:
    with _starting("torch", "triton"):
        from lazyckpt.engine.gpu.cuda import open_gpus

        return open_gpus(indexes)


def _visible_gpus(indexes: Sequence[int] | None) -> list[Gpu]:
    with _starting("torch"):
        from lazyckpt.engine.gpu.cuda import visible_gpus

        return visible_gpus(indexes)


@contextlib.contextmanager
def _starting(*libraries: str) -> Iterator[None]:
    for library in libraries:
        if importlib.util.find_spec(library) is None:
            raise UnusableError(f"{library} is not installed ({install_command('gpu')})")
    try:
        yield
    except UnusableError:
        raise
    except Exception as error:  # A broken install or driver can raise anything.
        raise UnusableError(f"torch or Triton could not start ({type(error).__name__}: {error})") from error


def _free_bytes(gpu: Gpu) -> int:
    """Starts a GPU, and returns its free memory."""
    try:
        free = gpu.free_bytes()
        if free < _LEAST_FREE:
            raise MemoryError(f"{free >> 20}MiB is free")
    except (MemoryError, RuntimeError) as error:
        raise UnusableError(f"{gpu.label} is full or busy ({error})") from error
    return free


def _device_cap(limits: Limits, free: int, needed: int = 0) -> int:
    return min(limits.max_device_memory or max(free // 2, needed), free)


def _room_for_model(gpu: Gpu, limits: Limits, needed: int) -> int:
    cap = _device_cap(limits, _free_bytes(gpu), needed)
    if cap < needed:
        raise too_little_on_device(needed, cap)
    return cap


def _started(gpus: Sequence[Gpu], limits: Limits, host: HostBudget, *, named: bool) -> dict[Gpu, int]:
    """Starts as many GPUs as the cap has room for, and gives each one's free bytes.

    A full or busy one is passed over, unless the user `named` it.
    """
    usable: dict[Gpu, int] = {}
    for gpu in gpus:
        count = len(usable)
        if count == (limits.threads or MOST_THREADS) or (
            count and not named and not host.has_room_for_another_gpu(count)
        ):
            break
        host.require_room_for_context(count, len(gpus) if named else count + 1)
        try:
            usable[gpu] = _free_bytes(gpu)
        except UnusableError:
            if named or (gpu is gpus[-1] and not usable):
                raise
    return usable


def _on_gpus(
    census: ProducerCensus, limits: Limits, host: HostBudget, indexes: Sequence[int] | None, *, required: bool
) -> Executor:
    host.require_room_for_libraries(len(indexes or [0]))
    opened = _open_gpus(indexes)
    from lazyckpt.engine.gpu.pipeline import GpuExecutor

    usable = _started(opened, limits, host, named=bool(indexes))
    gpus = list(usable)
    budget = host.divide(len(gpus), _device_cap(limits, min(usable.values())))

    work = Workload.of(census)
    models = ", ".join(dict.fromkeys(gpu.model for gpu in gpus))
    reason = f"as requested, {models}" if required else f"the job is large enough for {models}"
    if work.obstacles:
        reason += f"; tensors that need {some(work.obstacles, 8)} stay on the CPU"
    elif not work.elements:
        reason += "; but this job only copies, which the CPU does"
    return GpuExecutor(census, budget, gpus, reason, required=required)
