"""Runs the original model once, and keeps the statistics of each matrix's inputs."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Self

import numpy as np
from torch import Tensor

from lazyckpt.architectures import Role
from lazyckpt.engine.budget import Limits
from lazyckpt.engine.work import RunBudget, RunNeeds, Work
from lazyckpt.formats.importance import AMAX, TOKENS, InputStatistics, layout_of
from lazyckpt.graph.regions import Shape
from lazyckpt.inference.data import Tokens
from lazyckpt.inference.matrices import Matrix
from lazyckpt.inference.network import Network
from lazyckpt.inference.resources import Sizes, batches_of, computing
from lazyckpt.inference.stream import HiddenStates
from lazyckpt.inference.tally import Inputs, InputTally
from lazyckpt.model import Component, Model
from lazyckpt.model.origins import Origin

_SAMPLED_TOKENS = 8192
"""About how many tokens go backward for the sensitivities. More would cost much, and change the choices little."""


class CalibrationWork(Work):
    """Runs the model on calibration data, and records the importance and range of each matrix's inputs."""

    activity = "Calibrating"

    def __init__(self, model: Model, network: Network, tokens: Tokens, label: str = "the calibration") -> None:
        """Reserves space for each matrix's statistics. `network` is built from `model`, which must be dense."""
        super().__init__(label, model, [tokens.digest])
        widths = {name: shape[1] for name, shape in matrix_shapes(model.root, with_embeddings=False).items()}
        self.tokens = tokens
        self._network = network
        stride = math.ceil(tokens.count / _SAMPLED_TOKENS)
        self._sample = batches_of(tokens.sequences[::stride])
        """The first of the batches, which are spread evenly over the data."""
        self._batches = self._sample + batches_of([ids for at, ids in enumerate(tokens.sequences) if at % stride])
        self._sizes = Sizes(network, self._batches)
        tensors = {name: self.reserve(*kind) for name, kind in layout_of(widths).items()}
        self.statistics = InputStatistics(tensors, tokens.digest, "The calibration", model.layer_moves)
        self._amax = np.zeros(len(widths), np.float32)
        self._counts = np.zeros(len(widths), np.int64)

    @property
    def model(self) -> Model:
        return self._model

    @property
    def network(self) -> Network:
        return self._network

    @cached_property
    def needs(self) -> RunNeeds:
        return self._sizes.needs()

    def compute(self, limits: Limits, budget: RunBudget, advance: Callable[[int], None]) -> None:
        network = self._network
        with computing(limits, budget) as processor, network.prepared(processor.device):
            outside = InputTally(processor.stash(budget.allowance, self.needs), processor.device)
            self._start()
            with HiddenStates(network, self._batches, outside, processor.gpu) as stream:
                for layer in self._run_layers(stream):
                    advance(self._sizes.layer_bytes[layer])
                self._run_head(stream, outside, range(len(self._batches)))
            self._keep(outside.results(network.parameters_of(None)))
        self._finish()

    def _start(self) -> None:
        """Initializes each matrix's importance to ones, which remain if no calibration token reaches it."""
        for name in self.statistics.names:
            node = self.statistics.importance(name)
            self.write(node, np.ones(node.shape, np.float32))

    def _finish(self) -> None:
        self.write(self.statistics.tensors[AMAX], self._amax)
        self.write(self.statistics.tensors[TOKENS], self._counts)

    def _works(self) -> list[Self]:
        """This work, and the others that its pass serves."""
        return [work for work in (self, *self.alongside) if isinstance(work, type(self))]

    def _run_layers(self, stream: HiddenStates) -> Iterator[int]:
        """Takes all batches through each layer and records its inputs. Yields each layer's index after that."""
        for layer in stream.layers():
            tally = InputTally(stream.stash, self._network.device)
            stream.advance(tally)
            for work in self._works():
                work._keep(tally.results(self._network.parameters_of(layer)))
            del tally
            yield layer

    def _run_head(self, stream: HiddenStates, outside: InputTally, batches: range) -> None:
        """Runs any output head on these batches, only to record its inputs."""
        outside.skipped_outputs = self._network.vocabulary
        for number in batches if self._network.has_head else ():
            for _ in stream.logits(number):
                pass

    def _keep(self, results: Iterable[tuple[Matrix, Inputs]]) -> None:
        for matrix, inputs in results:
            importance = inputs.importance()
            for name in matrix.names:
                if self._fits(name, importance):
                    self.write(self.statistics.importance(name), importance.numpy())
                    self._amax[self.statistics.positions[name]] = inputs.amax
                    self._counts[self.statistics.positions[name]] = inputs.tokens

    def _fits(self, name: str, importance: Tensor) -> bool:
        """Whether a measured importance vector has as many entries as the stored matrix has inputs."""
        return name in self.statistics.positions and self.statistics.importance(name).shape == importance.shape


def matrix_shapes(component: Component, *, with_embeddings: bool) -> dict[str, Shape]:
    """The numbers of outputs and inputs of each matrix that `quantize` could be asked to encode."""
    shapes: dict[str, Shape] = {}
    for weight in component.dense.values():
        role = component.role(weight)
        if role is not Role.OTHER and (with_embeddings or role is not Role.EMBEDDING) and weight.node.nbytes:
            shapes |= {name: shape for name, shape in Origin.of(component, weight).shapes.items() if len(shape) == 2}
    return shapes
