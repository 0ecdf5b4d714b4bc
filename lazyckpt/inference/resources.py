"""What running a network needs, estimated from its shapes, and the cores or GPU that it gets."""

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from lazyckpt.engine.budget import Limits
from lazyckpt.engine.devices import APPLE_GPU, gpu_for_model
from lazyckpt.engine.materialize import reusing_plans
from lazyckpt.engine.work import LIBRARY_BYTES, RunBudget, RunNeeds
from lazyckpt.errors import JobError
from lazyckpt.inference import apple_gpu
from lazyckpt.inference.gpu_memory import STAGING_BYTES, GpuMemory, aligned
from lazyckpt.inference.matrices import ALLOWED, BLOCK_ELEMENTS, Matrix
from lazyckpt.inference.network import Network
from lazyckpt.inference.spinning import spinning_only_on_idle_cores
from lazyckpt.inference.stash import Stash
from lazyckpt.inference.stream import LOGITS_AT_ONCE
from lazyckpt.inference.weights import TRIM_ABOVE
from lazyckpt.storage import system
from lazyckpt.storage.sizes import KIB, MIB

FLOAT = 4
NARROW_FLOAT = 2
_TOKENS_IN_A_BATCH = 1024  # It does not follow the cap, since sums would then depend on the cap.
_COMPILER = 192 * MIB
_ONEDNN_CODE = 48 * MIB  # Its compiled products, for the few shapes that they come in.
_CUDA_LIBRARIES = 1024 * MIB  # They load as the run first calls them, so they cannot be measured before it.
_BETWEEN_PRODUCTS = 160 * MIB  # How much the heap may grow from one matrix product to the next.
_EACH_OBJECT = 4 * KIB  # A torch module, or the lazy nodes of a stored tensor.
_EACH_BATCH = MIB // 2  # Its thread, and the tensors too small to stash.


def batches_of(sequences: Sequence[Sequence[int]]) -> list[Tensor]:
    """Groups sequences into batches. Only those of one length go together, so that nothing is padded."""
    by_length: dict[int, list[Sequence[int]]] = {}
    for sequence in sequences:
        by_length.setdefault(len(sequence), []).append(sequence)
    batches: list[Tensor] = []
    for length, alike in by_length.items():
        batches += torch.split(torch.tensor(alike), max(1, _TOKENS_IN_A_BATCH // length))
    return batches


class Sizes:
    """Estimates the memory and arithmetic of one pass of some batches through a network."""

    def __init__(self, network: Network, batches: Sequence[Tensor]) -> None:
        self._network = network
        self._batches = batches
        self._config = network.model.config.get_text_config()
        self._layers = [network.matrices_of(layer) for layer in range(len(network.layers))]
        self.tokens = sum(batch.numel() for batch in batches)
        self.hidden: int = network.model.get_input_embeddings().weight.shape[1]
        self.layer_bytes = [NARROW_FLOAT * _elements(matrices) for matrices in self._layers]

    def needs(self) -> RunNeeds:
        network = self._network
        outside = NARROW_FLOAT * _elements(network.matrices_of(None))
        # The embeddings, and a layer's inputs and outputs.
        states = 3 * FLOAT * self.tokens * self.hidden
        working = max(self._layer_memory(), 6 * FLOAT * LOGITS_AT_ONCE)
        loaded = [sum(map(aligned, network.loaded_bytes(layer).values())) for layer in range(len(self._layers))]
        return RunNeeds(
            memory=self.fixed_memory() + max(working, _COMPILER),
            stashed=states + outside + max(self.layer_bytes),
            operations=sum(2.0 * self.rows(matrix) * _elements([matrix]) for layer in self._layers for matrix in layer),
            weight_bytes=sum(self.layer_bytes),
            passes=(len(self._layers),),
            working=working,
            layer_weights=max(loaded),
            outer_weights=sum(map(aligned, network.loaded_bytes(None).values())),
            for_gpu=_CUDA_LIBRARIES + 2 * STAGING_BYTES,
        )

    def needs_with_gradients(self, tokens: int) -> RunNeeds:
        """The needs of a forward pass, and of a backward pass that runs each layer again on so many of the tokens."""
        forward = self.needs()
        in_head = 4.0 * tokens * self.hidden * self._network.vocabulary
        working = max(self._layer_memory() + FLOAT * self._saved_for_backward(), 8 * FLOAT * LOGITS_AT_ONCE)
        return replace(
            forward,
            memory=self.fixed_memory() + max(working, _COMPILER),
            stashed=forward.stashed + 2 * FLOAT * tokens * self.hidden + self.tape_bytes(tokens),
            operations=forward.operations * (1 + 2 * tokens / self.tokens) + in_head,
            passes=2 * (len(self._layers),),
            working=working,
        )

    def tape_bytes(self, tokens: int) -> int:
        """What a backward pass keeps of the forward pass: the inputs of every layer, and of the last norm."""
        return FLOAT * tokens * self.hidden * (len(self._layers) + 3)

    def fixed_memory(self) -> int:
        """What is in use throughout a run: the libraries, the batches' threads, and norms outside the layers."""
        return LIBRARY_BYTES + _ONEDNN_CODE + _EACH_BATCH * len(self._batches) + self._network.small_bytes(None)

    def network_bytes(self) -> int:
        """What a network holds between its runs: its modules, its index of tensors, and norms outside the layers."""
        tensors = sum(len(matrix.names) for layer in self._layers for matrix in layer)
        modules = sum(1 for _ in self._network.model.modules())
        return _EACH_OBJECT * (modules + tensors) + self._network.small_bytes(None)

    def _saved_for_backward(self) -> int:
        """How many floats autograd keeps of one batch in one layer: about each matrix's inputs and outputs."""
        share = max(batch.numel() for batch in self._batches) / self.tokens
        return int(share * max(sum(self.rows(one) * sum(one.shape) for one in layer) for layer in self._layers))

    def rows(self, matrix: Matrix) -> int:
        """Estimates how many calibration tokens pass through a weight matrix: all, or an MoE expert's share."""
        experts = self._network.expert_count(matrix)
        if not experts or self._network.architecture.runs_every_expert:
            return self.tokens
        active: int = getattr(self._config, "num_experts_per_tok", None) or min(experts, 8)
        return self.tokens * active // experts

    def _layer_memory(self) -> int:
        matrices = [matrix for layer in self._layers for matrix in layer]
        tokens = max(batch.numel() for batch in self._batches)
        width = max((max(matrix.shape) for matrix in matrices), default=self.hidden)
        floats = tokens * (12 * self.hidden + 5 * width)
        if self._network.architecture.runs_every_expert:
            floats *= max(map(self._network.expert_count, matrices), default=0) or 1
        if self._config._attn_implementation == "eager":
            length = max(batch.shape[1] for batch in self._batches)
            floats += 4 * getattr(self._config, "num_attention_heads", 1) * tokens * length
        held_whole = [matrix for matrix in matrices if not matrix.is_plain or self._network.architecture.conv1d]
        floats += 2 * max([BLOCK_ELEMENTS, *(_elements([matrix]) for matrix in held_whole)])
        small = max(map(self._network.small_bytes, range(len(self._layers))))
        return FLOAT * floats + 2 * small


def _elements(matrices: Sequence[Matrix]) -> int:
    return sum(math.prod(matrix.shape) for matrix in dict.fromkeys(matrices))


class Processor(NamedTuple):
    """Where a model runs: torch's device, and its memory if it is a GPU that has its own."""

    device: torch.device
    gpu: GpuMemory | None = None

    def stash(self, allowance: int, needs: RunNeeds, *, models: int = 1, but_for: int = 0) -> Stash:
        """The stash of a run, which on a GPU gets room for the heads of so many `models`, and then for activations.

        `but_for` bytes of what the run stashes are kept elsewhere.
        """
        if self.gpu is None:
            return Stash(allowance)
        weights = self.gpu.share(models * needs.outer_weights)
        return Stash(allowance, self.gpu.share(models * (needs.stashed - but_for)), weights)


@contextmanager
def computing(limits: Limits, budget: RunBudget) -> Iterator[Processor]:
    """A context that picks the torch device and limits torch's threads. Of several GPUs, only one is used."""
    threads = torch.get_num_threads()
    torch.set_num_threads(limits.threads or min(threads, system.core_count()))
    earlier = ALLOWED.set(limits.allowed)
    ceiling = budget.cap + (0 if limits.whole_process else system.resident_bytes())
    trimming = TRIM_ABOVE.set(ceiling - _BETWEEN_PRODUCTS)
    try:
        with reusing_plans(), spinning_only_on_idle_cores(), _processor(limits, budget) as processor:
            yield processor
    finally:
        TRIM_ABOVE.reset(trimming)
        ALLOWED.reset(earlier)
        torch.set_num_threads(threads)
        system.keep_heaps_small()


@contextmanager
def _processor(limits: Limits, budget: RunBudget) -> Iterator[Processor]:
    if limits.device == APPLE_GPU:
        with (
            apple_gpu.running_model(limits, budget.needs.working) as device,
            torch.autograd.set_multithreading_enabled(False),
        ):
            yield Processor(device)
        return
    found = gpu_for_model(limits, budget.needs.working) if budget.may_use_gpu else None
    if found is None:
        yield Processor(torch.device("cpu"))
        return
    gpu, cap = found
    gc.collect()  # An earlier run's networks refer to themselves, and hold their heads on the GPU.
    try:
        with (
            gpu.running_model(limits.max_device_memory),
            # On a thread of the GPU's own, the backward pass would not see this run's context variables.
            torch.autograd.set_multithreading_enabled(False),
            closing(GpuMemory(gpu, cap, budget.needs, required=limits.device != "auto")) as memory,
        ):
            yield Processor(gpu.device, memory)
    except (torch.OutOfMemoryError, MemoryError) as error:
        if "out of memory" not in str(error):  # It is the host that has run out.
            raise
        raise JobError(
            f"{gpu.label} ran out of memory. Free some or change max_device_memory (--max-device-memory), "
            "or use shorter sequences or device cpu (--device)."
        ) from error
