"""Takes two streams through the model, the original and the quantized one, and quantizes each layer between them."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from lazyckpt.engine.work import RunNeeds
from lazyckpt.errors import some
from lazyckpt.formats.codecs.search import Search
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.node import Node
from lazyckpt.inference.calibration import CalibrationWork
from lazyckpt.inference.data import Tokens
from lazyckpt.inference.gptq.solver import TILE_ROWS, Moments, Solver, searched, tiles
from lazyckpt.inference.gptq.watching import InputSet, OriginalPass, QuantizedPass, Reached
from lazyckpt.inference.matrices import Matrix
from lazyckpt.inference.network import Network
from lazyckpt.inference.resources import FLOAT
from lazyckpt.inference.stream import HiddenStates
from lazyckpt.inference.tally import Inputs, InputTally
from lazyckpt.model import Model
from lazyckpt.model.weights import Parts


@dataclass(frozen=True)
class _Target:
    """A matrix that GPTQ will quantize: its scale search, and the tensors that receive the result."""

    search: Search
    parts: Parts
    """The reserved tensors that take the matrix's codes and scales."""
    decoded: Node
    """The dense weight that the quantized parts decode to."""


class GptqWork(CalibrationWork):
    """Quantizes a model with GPTQ, layer by layer. It also calibrates, for the weights outside the layers."""

    activity = "Quantizing"

    def __init__(self, model: Model, network: Network, tokens: Tokens) -> None:
        super().__init__(model, network, tokens, label="GPTQ")
        self._targets: dict[str, _Target] = {}
        layers = map(network.matrices_of, range(len(network.layers)))
        self.reachable = {name for matrices in layers for matrix in matrices for name in matrix.names}
        """The names of the matrices within the layers, which are those that GPTQ can quantize."""

    def add(self, search: Search, decode: Callable[[Parts], Node]) -> Parts:
        """Registers a matrix for GPTQ, and returns lazy tensors of its codes and scales. `decode` dequantizes those."""
        outputs = tuple(self.reserve(part.shape, part.dtype) for part in search.parts())
        self.add_fact(f"{search.name}:{type(search).__name__}:{search.variant}:{search.outputs}")
        self._targets[search.name] = _Target(search, outputs, decode((*map(self.draft_of, outputs), *search.shared)))
        return *outputs, *search.shared

    @cached_property
    def needs(self) -> RunNeeds:
        plain = self._sizes.needs()
        network = self._network
        stashed = 0
        operations = 2 * plain.operations
        for layer in range(len(network.layers)):
            chosen = self._chosen(layer)
            kept = sum(FLOAT * self._sizes.rows(matrix) * sum(matrix.shape) for matrix in chosen)
            stashed = max(stashed, kept + self._sizes.layer_bytes[layer])
            operations += sum(map(self._operations, chosen))
        width = max((target.search.shape[1] for target in self._targets.values()), default=0)
        # H and its factor; the drift of the inputs or the outputs, and of the residual stream; the copies of a tile.
        drift = max((min(target.search.shape) for target in self._targets.values()), default=0)
        solving = FLOAT * width * (2 * width + 2 * drift + 8 * TILE_ROWS)
        states = 3 * FLOAT * self._sizes.tokens * self._sizes.hidden
        return replace(
            plain, memory=plain.memory + solving, stashed=plain.stashed + states + stashed, operations=operations
        )

    def _operations(self, matrix: Matrix) -> float:
        """An upper bound on the floating-point operations of GPTQ for one matrix."""
        width = self._width(matrix)
        outputs = matrix.shape[0] * matrix.shape[1] // width
        summing = self._sizes.rows(matrix) * width * (width + 2.0 * min(width, outputs))
        return summing + width**2 * (width / 3 + 5 * outputs)

    def _width(self, matrix: Matrix) -> int:
        return self._targets[self._names(matrix)[0]].search.shape[1]

    def _names(self, matrix: Matrix) -> list[str]:
        return [name for name in matrix.names if name in self._targets]

    def _chosen(self, layer: int) -> list[Matrix]:
        return [matrix for matrix in self._network.matrices_of(layer) if self._names(matrix)]

    def _run_layers(self, stream: HiddenStates, outside: InputTally, advance: Callable[[int], None]) -> None:
        network = self._network
        finished: dict[str, Node] = {}
        with HiddenStates(network, self._batches, outside.unwatched()) as quantized_stream:
            for stage, layer in enumerate(stream.layers()):
                chosen = [matrix for matrix in self._chosen(layer) if self._names(matrix)[0] not in finished]
                is_resumed = stage < self.finished_stages
                experts = {matrix for matrix in chosen if network.expert_count(matrix)}
                original = OriginalPass(stream.stash, network.device, () if is_resumed else set(chosen), experts)
                stream.advance(original)
                original.forget()
                results = dict(original.results(network.parameters_of(layer)))
                self._keep(results.items())

                quantized = QuantizedPass(stream.stash, network.device, finished)
                if not is_resumed:
                    layer_work = _LayerWork(self, self._targets, results, finished)
                    layer_work.run(chosen, original, quantized, quantized_stream)
                    self.finish_stage()
                finished |= {name: self._targets[name].decoded for matrix in chosen for name in self._names(matrix)}
                del original
                quantized_stream.advance(quantized)
                quantized.forget()
                advance(self._sizes.layer_bytes[layer])
        # Text may pass a layer by, such as one that attends to images.
        for name, target in self._targets.items():
            if name not in finished:
                _write(self, target, _only_searched(target.search, torch.ones(target.search.shape[1])))


class _LayerWork:
    def __init__(
        self, work: GptqWork, targets: Mapping[str, _Target], inputs: Mapping[Matrix, Inputs], finished: dict[str, Node]
    ) -> None:
        self._work = work
        self._targets = targets
        self._inputs = inputs
        self._finished = finished

    def run(
        self, chosen: Sequence[Matrix], original: OriginalPass, quantized: QuantizedPass, stream: HiddenStates
    ) -> None:
        """Runs GPTQ on a layer's matrices in forward order, so each sees inputs from the already quantized ones."""
        in_sets = {matrix for each in original.sets for matrix in each.matrices}
        for matrix in chosen:
            if matrix in original.expert_inputs:
                self._quantize([matrix], self._moments_of_expert(matrix, original, stream.device))
            elif matrix not in in_sets:
                self._quantize([matrix], None)
        while original.sets:
            input_set = original.sets.pop(0)
            self._quantize(input_set.matrices, _moments_of_set(input_set, quantized, stream))

    def _moments_of_expert(self, matrix: Matrix, original: OriginalPass, device: torch.device) -> Moments:
        """An expert's Hessian, from the original model, since the quantized one routes other tokens to it."""
        inputs = self._inputs[matrix]
        moments = Moments(len(inputs.squares), device)
        for kept in original.expert_inputs.pop(matrix):
            moments.add(kept().to(device).float())
        if inputs.prior is not None:
            moments.gram.diagonal().add_(inputs.prior.float())
        return moments

    def _quantize(self, matrices: Sequence[Matrix], moments: Moments | None) -> None:
        """Quantizes matrices that share an input with GPTQ, or with only a scale search if there is no Hessian."""
        names = {name: matrix for matrix in matrices for name in matrix.names if name in self._targets}
        solver = moments and Solver(moments)
        if solver and solver.has_failed:
            self._work.warnings.append(f"The inputs of {some(names)} gave GPTQ nothing to go by: it only got a search.")
        for name, matrix in names.items():
            if name in self._finished:  # The loader splits it into several.
                continue
            target = self._targets[name]
            width = target.search.shape[1]
            importance = self._inputs[matrix].importance() if matrix in self._inputs else torch.ones(0)
            if len(importance) != width:
                pieces = _only_searched(target.search, torch.ones(width))
            elif solver:
                pieces = solver.parts(target.search, importance)
            else:
                pieces = _only_searched(target.search, importance)
            _write(self._work, target, pieces)
            self._finished[name] = target.decoded


def _write(work: GptqWork, target: _Target, pieces: Iterable[tuple[int, Sequence[HostArray]]]) -> None:
    for start, arrays in pieces:
        for part, output, values in zip(target.parts, target.search.outputs, arrays, strict=True):
            work.write(part, values, start // output.per[0])


def _only_searched(search: Search, importance: Tensor) -> Iterable[tuple[int, Sequence[HostArray]]]:
    for start, weights in tiles(search):
        yield start, searched(search, weights, importance)


def _moments_of_set(input_set: InputSet, quantized: QuantizedPass, stream: HiddenStates) -> Moments | None:
    moments = None
    for batch in input_set.originals:
        with stream.trying(batch) as run_layer:
            if reached := quantized.run_to(input_set, run_layer):
                moments = moments or Moments(reached.inputs.shape[1], stream.device)
                moments.add(reached.inputs)
                _add_drift(moments, reached, input_set, batch)
    return moments


def _add_drift(moments: Moments, reached: Reached, input_set: InputSet, batch: int) -> None:
    inputs = reached.inputs
    original = input_set.originals[batch]().to(inputs.device)
    if len(original) != len(inputs):  # The layer chose other tokens for it.
        return
    lacking = []
    if reached.outputs is None:
        moments.add_input_drift(inputs, original - inputs)
    else:
        lacking.append(original - reached.outputs)
    if reached.residual is not None and batch in input_set.residuals and len(input_set.matrices) == 1:
        lacking.append(input_set.residuals[batch]().to(inputs.device) - reached.residual)
    if lacking:
        moments.add_output_drift(inputs, functools.reduce(torch.add, lacking))
