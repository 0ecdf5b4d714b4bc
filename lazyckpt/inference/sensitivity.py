"""Runs the original model forward and backward, and keeps how much the errors of each matrix matter."""

import re
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
from torch import Tensor

from lazyckpt.architectures import Role
from lazyckpt.engine.budget import Limits
from lazyckpt.engine.work import RunBudget, RunNeeds
from lazyckpt.formats.importance import SENSITIVITY
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.dtypes import FLOAT32
from lazyckpt.graph.node import Node
from lazyckpt.graph.stored import constant
from lazyckpt.graph.tracing import Trace, trace
from lazyckpt.graph.views import transpose
from lazyckpt.inference.apple_gpu import in_float64
from lazyckpt.inference.backward import Backpropagation
from lazyckpt.inference.calibration import CalibrationWork, matrix_shapes
from lazyckpt.inference.data import Tokens
from lazyckpt.inference.gpu_memory import GpuMemory
from lazyckpt.inference.gradients import GradientTally
from lazyckpt.inference.matrices import Matrix
from lazyckpt.inference.network import Network
from lazyckpt.inference.resources import computing
from lazyckpt.inference.stash import Stash
from lazyckpt.model import Model


class BackwardWork(CalibrationWork):
    """A calibration that also backpropagates, from the last layer to the first. Subclasses use each layer's tally."""

    reads_in_pass = 2

    def __init__(self, model: Model, network: Network, tokens: Tokens, label: str, *, on_a_sample: bool) -> None:
        super().__init__(model, network, tokens, label)
        self._backward = self._sample if on_a_sample else self._batches
        """The batches that go backward."""
        self._backward_tokens = sum(batch.numel() for batch in self._backward)
        weights = model.root.dense.values()
        self._inputs_first = {weight.name for weight in weights if model.root.role(weight) is Role.CONV1D}
        self._traces: dict[object, Trace | None] = {}

    @cached_property
    def needs(self) -> RunNeeds:
        return self._sizes.needs_with_gradients(self._backward_tokens)

    def compute(self, limits: Limits, budget: RunBudget, advance: Callable[[int], None]) -> None:
        network = self._network
        # The layers' inputs are read only once, so they get what memory is left.
        tape_bytes = self._sizes.tape_bytes(self._backward_tokens)
        allowance = min(budget.allowance, self.needs.stashed - tape_bytes)
        forward_share = 1 + round(3 * len(self._backward) / len(self._batches))  # One part in so many of the work.
        with computing(limits, budget) as processor, network.prepared(processor.device):
            gpu = processor.gpu
            self._prepare(gpu)
            stash = processor.stash(allowance, budget.needs, but_for=tape_bytes)
            tape = Stash(budget.allowance - allowance, gpu.share(tape_bytes) if gpu else None)
            outside = self._tally(stash, None, 0)
            for work in self._works():
                work._start()
            with Backpropagation(network, self._batches, outside, tape, len(self._backward), gpu) as stream:
                for layer in self._run_layers(stream):
                    advance(self._sizes.layer_bytes[layer] // forward_share)
                stream.start_at_head()
                self._run_head(stream, outside, range(len(self._backward), len(self._batches)))
                outside.forget()
                stage = -1
                for stage, layer in enumerate(stream.layers_backward()):
                    tally = self._tally(stash, layer, stage)
                    stream.retreat(tally)
                    tally.finish()
                    self._take(layer, tally, stage)
                    del tally
                    advance(self._sizes.layer_bytes[layer] - self._sizes.layer_bytes[layer] // forward_share)
            outside.finish()
            self._take(None, outside, stage + 1)
            for work in self._works():
                work._keep(outside.results(network.parameters_of(None)))
                work._finish()

    def _prepare(self, gpu: GpuMemory | None) -> None:
        """A hook for a subclass that needs some of the GPU, before the stashes take the rest."""

    def _tally(self, stash: Stash, layer: int | None, stage: int) -> GradientTally:
        """What records a layer's backward pass, or with None that of the matrices outside the layers."""
        return GradientTally(stash, self._network.device, self._network.tied_heads)

    @abstractmethod
    def _take(self, layer: int | None, tally: GradientTally, stage: int) -> None:
        """Makes the results of one layer's tally. `stage` counts the layers that came back before it."""

    def outputs_of(self, matrix: Matrix, *, inputs_first: bool) -> Trace | None:
        """Which row of which of `matrix.names` gives each output. None if the loader does more than to move rows."""
        if matrix.is_plain:
            (name,) = matrix.names
            is_as_expected = inputs_first == (name in self._inputs_first)
            shape = matrix.shape[::-1] if inputs_first else matrix.shape
            return trace({name: shape}, lambda given: given[name]) if is_as_expected else None

        def arrange(given: Mapping[str, Node]) -> Node:
            loaded = matrix.load(given)
            node = constant(loaded.contiguous().numpy(), FLOAT32) if isinstance(loaded, Tensor) else loaded
            return transpose(node) if inputs_first else node

        key = matrix.shape, matrix.stored_shapes, inputs_first, re.sub(r"\.\d+\.", ".", " ".join(matrix.names))
        if key not in self._traces:  # Every expert of every layer gives the same.
            found = trace(dict(zip(matrix.names, matrix.stored_shapes, strict=True)), arrange)
            self._traces[key] = found if found and (np.diff(found.columns) == 1).all() else None
        return self._traces[key]


class SensitivityWork(BackwardWork):
    """Calibrates, and also records each matrix's sensitivity: how much an error in each row and column raises KL."""

    def __init__(self, model: Model, network: Network, tokens: Tokens) -> None:
        super().__init__(model, network, tokens, "the calibration", on_a_sample=True)
        self.add_fact("with sensitivities")
        self._shapes = matrix_shapes(model.root, with_embeddings=True)
        added = {name + SENSITIVITY: self.reserve((sum(shape),), FLOAT32) for name, shape in self._shapes.items()}
        self.statistics = replace(self.statistics, tensors={**self.statistics.tensors, **added})

    def _take(self, layer: int | None, tally: GradientTally, stage: int) -> None:
        vectors: dict[str, HostArray] = {}
        for matrix in dict.fromkeys(self._network.matrices_of(layer)):
            sums = tally.sensitivities.get(tally.twins.get(matrix, matrix))
            if sums is None or not (found := self.outputs_of(matrix, inputs_first=sums.inputs_first)):
                continue
            shares = (sums.outputs * in_float64(sums.row_squares)).cpu().numpy()
            if not shares.any():
                continue
            for position, name in enumerate(matrix.names):
                rows, columns = self._shapes.get(name, (0, 0))
                if columns == len(sums.inputs):
                    vector = vectors.setdefault(name, np.zeros(rows + columns, np.float32))
                    is_own = found.matrices == position
                    vector[found.rows[is_own]] = shares[is_own] / self._backward_tokens
                    vector[rows:] = sums.inputs.cpu().numpy() / shares.sum()
        for name, vector in vectors.items():
            self.write(self.statistics.tensors[name + SENSITIVITY], vector)
