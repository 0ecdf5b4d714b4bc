"""Takes the calibration through the model and back, and quantizes each layer as the gradients pass it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch

from lazyckpt.architectures.names import rows_with_feedback
from lazyckpt.engine.budget import Limits
from lazyckpt.engine.devices import kernel_obstacle
from lazyckpt.engine.gpu.memory import KERNEL_LIBRARY_BYTES
from lazyckpt.engine.work import RunBudget, RunNeeds, Work
from lazyckpt.graph.dtypes import FLOAT32, INT8
from lazyckpt.graph.node import Node
from lazyckpt.graph.views import reshape
from lazyckpt.inference.apple_gpu import for_arithmetic
from lazyckpt.inference.data import Tokens
from lazyckpt.inference.gptq.curvature import BAND, TOKENS_AT_ONCE, CurvatureTally
from lazyckpt.inference.gptq.gpu_rounding import GpuRounding
from lazyckpt.inference.gptq.layer import GlobalScale, LayerCurvature, LayerSolver, Scaling, Target, solve_layer
from lazyckpt.inference.gptq.solver import block_rows
from lazyckpt.inference.gpu_memory import GpuMemory
from lazyckpt.inference.gradients import GradientTally
from lazyckpt.inference.matrices import Matrix
from lazyckpt.inference.network import Network
from lazyckpt.inference.resources import FLOAT, NARROW_FLOAT
from lazyckpt.inference.sensitivity import BackwardWork
from lazyckpt.inference.stash import Stash
from lazyckpt.model import Codec, Dense, Model
from lazyckpt.model.folds import Fold
from lazyckpt.model.grids import ScalarGrid
from lazyckpt.model.origins import Origin
from lazyckpt.model.weights import Parts
from lazyckpt.storage import log, system

_BYTES_FOR_EACH_WEIGHT = 28  # Of a block that is being rounded: its copies, levels and packed fields.
_ROUNDING_OPERATIONS = 2500  # For each weight, as many floating-point operations as take the time of its candidates.


class GptqWork(BackwardWork):
    """Quantizes a model with GPTQ, from its last layer to its first. It also calibrates, for any other weights."""

    activity = "Quantizing"
    further_reads = 1

    def __init__(self, source: Model, model: Model, network: Network, tokens: Tokens) -> None:
        """`model` is the `source` decoded, and `network` runs it."""
        super().__init__(model, network, tokens, "GPTQ", on_a_sample=False)
        self._source = source
        self._targets: dict[str, list[Target]] = defaultdict(list)
        """By the name of each matrix that they are made of."""
        self._scalings: dict[str, Scaling] = {}
        self._taken: set[Target] = set()
        self._threads = self._most_threads = 1
        self._rounding: GpuRounding | None = None
        self._reachable = {name for matrices in network.matrices.values() for one in matrices for name in one.names}

    def reaches(self, origin: Origin) -> bool:
        """Whether the running model has all the matrices that a weight is made of."""
        return self._reachable.issuperset(origin.shapes)

    def add(self, codec: Codec, weights: Sequence[tuple[Dense, Origin]]) -> list[Parts]:
        """Registers weights that share any global scale, and returns lazy tensors of each one's codes and scales."""
        shared = GlobalScale(self.reserve((1,), FLOAT32)) if codec.grids(weights[0][0])[0].global_range else None
        if shared:
            self.further_reads = 2  # One finds the largest magnitude.
        all_parts = []
        for weight, origin in weights:
            parts: list[Node] = []
            heights = {name: shape[0] for name, shape in origin.shapes.items()}
            for view, (node, grid) in enumerate(zip(codec.views(weight.node), codec.grids(weight), strict=True)):
                *leading, columns = node.shape
                results = [self.reserve((math.prod(leading), width), dtype) for width, dtype in grid.layout(columns)]
                target = Target(weight.name, node, grid, heights, partial(origin.trace, codec, view), results, shared)
                for name in heights:
                    self._targets[name].append(target)
                parts += grid.parts([reshape(result, (*leading, result.shape[1])) for result in results])
                if shared:
                    shared.targets.append(target)
                    parts.append(shared.result)
            self.add_fact(f"{weight.name}:{codec}")
            all_parts.append(tuple(parts))
        return all_parts

    def add_folds(self, folds: Iterable[Fold]) -> dict[Fold, Node]:
        """Registers those folds whose matrices are all quantized here. Returns each one's exponents, lazily."""
        weights = self._model.root.dense
        for fold in folds:
            writer = weights[fold.writer].node
            is_norm = len(writer.shape) == 1
            if all(name in self._targets for name in (*fold.readers, *[fold.writer] * (not is_norm))):
                result = self.reserve((len(fold.rows),), INT8)
                self._scalings[fold.readers[0]] = Scaling(fold, result, writer if is_norm else None)
                self.add_fact(f"scaling {fold.writer}")
        return {scaling.fold: scaling.result for scaling in self._scalings.values()}

    def can_serve(self, other: Work) -> bool:
        return isinstance(other, GptqWork) and other._source is self._source and other.tokens == self.tokens

    @cached_property
    def needs(self) -> RunNeeds:
        plain = self._sizes.needs_with_gradients(self._backward_tokens)
        stashed, operations, rounding = 0, plain.operations, 0
        for layer in (None, *range(len(self._network.layers))):
            chosen = self._chosen(layer)
            kept = (self._sizes.rows(matrix) * (self._width(matrix) + _outputs_kept(matrix)) for matrix in chosen)
            stashed = max(stashed, NARROW_FLOAT * sum(kept))
            operations += sum(map(self._hessian_operations, chosen))
            rounding += sum(math.prod(one.shape) * (self._width(one) + _ROUNDING_OPERATIONS) for one in chosen)
        # The backward pass has freed its activations by the time that a layer is solved.
        solving = self._set_memory(of_experts=False) + self._thread_memory()
        has_kernel = all(isinstance(one.grid, ScalarGrid) for targets in self._targets.values() for one in targets)
        return replace(
            plain,
            memory=max(plain.memory, self._sizes.fixed_memory() + solving),
            stashed=plain.stashed + stashed,
            operations=operations + rounding,
            cpu_operations=0 if has_kernel else rounding,
            working=max(plain.working, solving),
            for_gpu=plain.for_gpu + KERNEL_LIBRARY_BYTES,
        )

    def compute(self, limits: Limits, budget: RunBudget, advance: Callable[[int], None]) -> None:
        each = self._largest_thread_memory()
        self._most_threads = limits.threads or torch.get_num_threads()
        more = min(self._most_threads - 1, budget.allowance // 2 // each)
        self._threads = 1 + more
        try:
            super().compute(limits, replace(budget, allowance=budget.allowance - more * each), advance)
        finally:
            self._rounding = None

    def _prepare(self, gpu: GpuMemory | None) -> None:
        if gpu is None:
            return
        each = self._largest_thread_memory()
        # The host holds at most the Hessian's factor, so more threads fit where the Hessian itself would have been.
        on_host = min(self._most_threads, self._threads + self._set_memory(of_experts=False) // 2 // each)
        self._threads = 1 + gpu.take((on_host - 1) * each) // each
        if obstacle := kernel_obstacle(gpu.gpu):
            log.warn(f"GPTQ rounds on the CPU, which is slower, since {obstacle}.")
        else:
            self._rounding = GpuRounding(gpu.gpu, self._threads, required=gpu.required)

    def _largest_thread_memory(self) -> int:
        return max(work._thread_memory() for work in self._works())  # The threads round for all of them.

    def _thread_memory(self) -> int:
        """What one thread needs to round a block of rows, or a whole expert."""
        widths = {target.node.shape[-1] for targets in self._targets.values() for target in targets}
        block = max((_BYTES_FOR_EACH_WEIGHT * width * block_rows(width) for width in widths), default=1)
        return block + 6 * FLOAT * 1024**2 + self._set_memory(of_experts=True)

    def _set_memory(self, *, of_experts: bool) -> int:
        """The most that one set of inputs needs: its Hessian and a factor of it, and the Hessians of the outputs."""
        network = self._network
        layers = (None, *range(len(network.layers)))
        chosen = (
            one for layer in layers for one in self._chosen(layer) if bool(network.expert_count(one)) == of_experts
        )
        sizes = {(self._width(matrix), _outputs_kept(matrix)) for matrix in chosen}
        floats = (
            width * (2 * width + 4 * BAND) + 3 * TOKENS_AT_ONCE * max(width, rows) + 2 * rows * block_rows(width)
            for width, rows in sizes
        )
        return FLOAT * max(floats, default=0)

    def _hessian_operations(self, matrix: Matrix) -> float:
        """About how many floating-point operations it takes to sum and factor one matrix's Hessians."""
        width = self._width(matrix)
        summing = self._sizes.rows(matrix) * (width**2 + _outputs_kept(matrix) * block_rows(width))
        return summing + width**3

    def _width(self, matrix: Matrix) -> int:
        return matrix.stored_shapes[0][0 if matrix.names[0] in self._inputs_first else -1]

    def _chosen(self, layer: int | None) -> list[Matrix]:
        matrices = dict.fromkeys(self._network.matrices_of(layer))
        return [matrix for matrix in matrices if any(name in self._targets for name in matrix.names)]

    def _tally(self, stash: Stash, layer: int | None, stage: int) -> GradientTally:
        unfinished = [work for work in self._works() if layer is None or stage >= work.finished_stages]
        matrices = self._network.matrices_of(layer)
        chosen = {one for one in matrices for work in unfinished if any(name in work._targets for name in one.names)}
        with_gradients = {matrix for matrix in chosen if layer is not None and _outputs_kept(matrix)}
        # A tied embedding's two uses are in one Hessian, so each must count with its true weight.
        power = 1.0 if layer is None else 0.5
        return CurvatureTally(stash, self._network.device, self._network.tied_heads, chosen, with_gradients, power)

    def _take(self, layer: int | None, tally: GradientTally, stage: int) -> None:
        assert isinstance(tally, CurvatureTally)
        system.return_freed_memory()  # That of the backward pass, which the Hessians would come on top of.
        network = self._network
        matrices = dict.fromkeys(network.matrices_of(layer))
        outputs = {}
        for matrix in matrices:
            sums = tally.sensitivities.get(tally.twins.get(matrix, matrix))
            inputs_first = sums.inputs_first if sums else network.architecture.stacks_inputs_first
            if found := self.outputs_of(matrix, inputs_first=inputs_first):
                outputs[matrix] = found
        importance = {matrix: inputs.importance() for matrix, inputs in tally.results(network.parameters_of(layer))}
        curvature = LayerCurvature(tally, outputs, importance, for_arithmetic(network.device))
        names = [name for matrix in matrices for name in matrix.names]
        solvers = {}
        for work in self._works():
            # At the end, it also takes the layers that text passed by, such as those that attend to images.
            targets = work._take_targets(work._targets if layer is None else names)
            if layer is None or stage >= work.finished_stages:
                solvers[work] = LayerSolver(curvature, targets, work._scalings, work.write, self._rounding)
        solve_layer(curvature, list(solvers.values()), lambda one: bool(network.expert_count(one)), self._threads)
        for work in solvers if layer is not None else ():
            work.finish_stage()

    def _start(self) -> None:
        super()._start()
        self._taken = set()

    def _take_targets(self, names: Iterable[str]) -> list[Target]:
        """The targets that are made of these matrices, but for those that an earlier layer had."""
        found = dict.fromkeys(target for name in names for target in self._targets.get(name, ()))
        targets = [target for target in found if target not in self._taken]
        self._taken.update(targets)
        return targets


def _outputs_kept(matrix: Matrix) -> int:
    """The number of a matrix's outputs if their gradients are kept, for passing errors between its rows. Else 0."""
    pairs = zip(matrix.names, matrix.stored_shapes, strict=True)
    has_feedback = any(rows_with_feedback(name, shape[0]) for name, shape in pairs)
    return sum(shape[0] for shape in matrix.stored_shapes) if has_feedback else 0
