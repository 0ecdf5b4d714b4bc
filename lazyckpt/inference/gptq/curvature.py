"""The Hessians of the KL divergence for a layer's matrices: one over their inputs, and one over their outputs."""

import threading
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lazyckpt.formats.importance import FEW_TOKENS
from lazyckpt.graph.device import HostArray
from lazyckpt.inference.apple_gpu import for_arithmetic
from lazyckpt.inference.gradients import GradientTally, Reading
from lazyckpt.inference.matrices import Matrix
from lazyckpt.inference.stash import Kept, Stash

BAND = 256
"""How many rows or columns of a Hessian one product gives."""
TOKENS_AT_ONCE = 1024
_DAMPING = 0.12  # Of each input's own diagonal. An attention sink would swamp a share of the mean.
_DAMPING_OF_FEW_TOKENS = 0.5  # Times the inputs for each token, where that is more.
_FLOOR = 0.02  # Of the median diagonal.
_MASSIVE = 256  # Times the median diagonal.


@dataclass(eq=False)
class InputSet:
    """Matrices that read the same inputs, such as q, k and v, with those inputs for all tokens."""

    matrices: dict[Matrix, None] = field(default_factory=dict)
    inputs: list[Kept] = field(default_factory=list)
    """In pieces of `[tokens, inputs]`, each token times the root of how much it counts."""
    tokens: int = 0
    total_weight: float = 0.0
    peaks: HostArray = field(default_factory=lambda: np.zeros(1, np.float32))
    """The largest magnitude of each input."""


class CurvatureTally(GradientTally):
    """Backpropagates through a layer, and stashes the inputs of the `chosen` matrices and some of their gradients.

    `token_power` is the power of a token's weight by which it counts in a Hessian. Below 1, few tokens do not dominate.
    """

    def __init__(
        self,
        stash: Stash,
        device: torch.device,
        twins: Mapping[Matrix, Matrix],
        chosen: Container[Matrix],
        with_gradients: Container[Matrix],
        token_power: float,
    ) -> None:
        super().__init__(stash, device, twins)
        self.sets: dict[Matrix, InputSet] = {}
        """By each matrix, in the order in which their gradients came."""
        self.output_peaks: dict[Matrix, Tensor] = {}
        """The largest magnitude of any output of each chosen matrix."""
        self._totals: dict[InputSet, tuple[Tensor, Tensor, Tensor]] = {}
        """Each set's tokens, total weight and peaks, on the model's device until `finish`."""
        self._chosen = chosen
        self._with_gradients = with_gradients
        self._token_power = token_power
        self._gradients: dict[Matrix, list[Kept]] = {}

    def product(self, matrix: Matrix, inputs: Tensor, bias: Tensor | None, *, inputs_first: bool) -> Tensor:
        outputs = super().product(matrix, inputs, bias, inputs_first=inputs_first)
        if matrix in self._chosen and outputs.numel():
            least, most = outputs.detach().aminmax()
            peak = torch.maximum(-least, most)
            self.output_peaks[matrix] = torch.maximum(self.output_peaks.get(matrix, peak), peak)
        return outputs

    def finish(self) -> None:
        super().finish()
        for found, (tokens, weight, peaks) in self._totals.items():
            found.tokens, found.total_weight, found.peaks = int(tokens), float(weight), peaks.cpu().numpy()
        self._totals = {}

    def _keep_reading(self, reading: Reading) -> None:
        matrices = [self.twins.get(matrix, matrix) for matrix in reading.matrices]
        if not any(matrix in self._chosen for matrix in (*reading.matrices, *matrices)):
            return
        found = next(filter(None, map(self.sets.get, matrices)), None) or InputSet()
        for matrix in matrices:
            if self.sets.setdefault(matrix, found) is found:
                found.matrices[matrix] = None
        rows, weights = reading.inputs, reading.token_weights
        tokens = weights.count_nonzero()
        peaks = torch.maximum(rows.amax(0), -rows.amin(0)) if len(rows) else rows.new_zeros(rows.shape[1])
        if rows.is_cpu and tokens < len(rows):  # They would add zeros. Finding them on a GPU would wait for it.
            rows, weights = rows[weights != 0], weights[weights != 0]
        weights = weights**self._token_power
        found.inputs.append(self.stash.keep((rows * weights.sqrt()[:, None]).bfloat16()))
        earlier = self._totals.get(found, (0, 0, peaks))
        self._totals[found] = earlier[0] + tokens, earlier[1] + weights.sum(), torch.maximum(earlier[2], peaks)

    def _keep_gradients(self, matrix: Matrix, gradients: Tensor) -> None:
        if matrix in self._with_gradients:
            self._gradients.setdefault(matrix, []).append(self.stash.keep(gradients.bfloat16()))

    def output_hessians(self, matrix: Matrix, blocks: Sequence[HostArray]) -> list[Tensor]:
        """For each block of a matrix's outputs, the sum of their gradients' outer products. Empty if none were kept."""
        if matrix not in self._gradients:
            return []
        device = for_arithmetic(self._device)
        grams = [torch.zeros(len(block), len(block), device=device) for block in blocks]
        picks = [
            slice(block[0], block[-1] + 1) if (np.diff(block) == 1).all() else torch.from_numpy(block).to(device)
            for block in blocks
        ]
        for gradients in _joined(self._gradients[matrix], device):
            for gram, pick in zip(grams, picks, strict=True):
                _add_lower_triangle(gram, gradients[:, pick].float())
        return [_mirrored(gram).cpu() for gram in grams]

    def column_energies(self, matrices: Sequence[Matrix]) -> Tensor:
        """For each input of these `[out, in]` matrices, its squared weights times their outputs' squared gradients."""
        pieces = (
            self.sensitivities[matrix].outputs[rows].float().to(block.device) @ block.float().square()
            for matrix in matrices
            for rows, block in self.each_block(matrix)
        )
        return torch.stack(list(pieces)).sum(0).cpu()


class Columns:
    """The order in which GPTQ rounds a matrix's columns, from the last, and how it passes their errors on."""

    def __init__(self, order: HostArray, feedback: Tensor, pivots: Tensor) -> None:
        self.order = order
        """The columns of a group stay together."""
        self.on_device = feedback, pivots
        """The feedback and the pivots, where the Hessian was factored."""
        self.pivots: HostArray = pivots.cpu().numpy()  # This waits for a GPU, so other streams may then read both.
        """In that order: how much the error that is left in each column counts."""
        self._feedback: HostArray | None = None
        self._downloading = threading.Lock()

    @property
    def feedback(self) -> HostArray:
        """At `[j, k]`, for k after j in that order: the share of column k's error that column j takes on."""
        with self._downloading:
            if self._feedback is None:
                self._feedback = self.on_device[0].cpu().numpy()
        return self._feedback


class InputHessian:
    """The damped Hessian of the inputs of some matrices. `importance` stands in for the tokens that it did not see."""

    def __init__(self, found: InputSet | None, importance: Tensor, device: torch.device) -> None:
        width = len(importance)
        self._gram = gram = torch.zeros(width, width, device=device)
        tokens = found.tokens if found and found.total_weight else 0
        if found and tokens:
            for rows in _joined(found.inputs, device):
                _add_lower_triangle(gram, rows.float())
            _mirrored(gram)
        diagonal = gram.diagonal()
        importance = importance.to(device)
        if typical := _median(diagonal):
            gram /= typical
        diagonal *= 1 + max(_DAMPING, _DAMPING_OF_FEW_TOKENS * width / max(tokens, FEW_TOKENS))
        diagonal += _FLOOR + importance / _median(importance) * FEW_TOKENS / max(tokens, 1)

    @property
    def massive_inputs(self) -> HostArray:
        """The numbers of the inputs that are far larger than the rest, as a few are in an attention sink."""
        diagonal = self._gram.diagonal()
        return (diagonal > _MASSIVE * diagonal.median()).nonzero()[:, 0].cpu().numpy()

    @cached_property
    def unexplained(self) -> Tensor:
        """For each input, the part of its mean square that the other inputs cannot make up for."""
        factor = lower_factor(self._gram.clone())
        squares = []
        for start in range(0, len(factor), BAND):
            units = torch.eye(len(factor) - start, min(BAND, len(factor) - start), device=factor.device)
            squares.append(_solved_in_bands(factor, start, units).square().sum(0))
        return 1 / torch.cat(squares).cpu()

    def columns(self, inputs: HostArray, factors: HostArray, group: int, *, by_column: bool) -> Columns:
        """Prepares GPTQ for a matrix whose columns read these `inputs`, each multiplied by its input's factor.

        Groups go from the least to the most active, as do their columns if they are rounded `by_column`. Otherwise an
        encoder rounds each group at once, and cannot hit the weights of massive inputs exactly. Their errors are then
        not passed on, since the other weights would have to grow several times over to make up for them.
        """
        activity = (self._gram.diagonal().cpu().numpy() / factors**2)[inputs].reshape(-1, group)
        groups = activity.mean(1).argsort(kind="stable")
        within = activity[groups].argsort(1, kind="stable") if by_column else np.arange(group)
        order = (groups[:, None] * group + within).ravel()
        picked = torch.from_numpy(inputs[order]).to(self._gram.device)
        scales = torch.from_numpy(1 / factors[inputs[order]]).to(self._gram.device)
        ordered = torch.empty_like(self._gram)
        for rows, out in zip(torch.split(picked, BAND), torch.split(ordered, BAND), strict=True):
            torch.index_select(self._gram[rows], 1, picked, out=out)
        if not by_column:
            (massive,) = np.nonzero(np.isin(inputs[order], self.massive_inputs))
            own = ordered[massive, massive]
            ordered[massive] = 0
            ordered[:, massive] = 0
            ordered[massive, massive] = own
        upper = lower_factor(ordered.mul_(scales).mul_(scales[:, None])).T
        roots = upper.diagonal().clone()
        return Columns(order, upper.div_(roots[:, None]).contiguous(), roots.square())


def _median(values: Tensor) -> float:
    """The median of the positive values, or 0 if there is none."""
    positive = values[values > 0]
    return float(positive.median()) if len(positive) else 0.0


def _joined(pieces: Sequence[Kept], device: torch.device) -> Iterator[Tensor]:
    """Yields stashed rows in runs that make an efficient product, since an expert gets few from each batch."""
    run: list[Tensor] = []
    for number, kept in enumerate(pieces, 1):
        run.append(kept().to(device))
        if 2 * sum(map(len, run)) > TOKENS_AT_ONCE or number == len(pieces):
            yield torch.cat(run) if len(run) > 1 else run[0]
            run = []


def _add_lower_triangle(gram: Tensor, rows: Tensor) -> None:
    for start in range(0, rows.shape[1], BAND):
        band = slice(start, start + BAND)
        gram[start:, band].addmm_(rows[:, start:].T, rows[:, band])


def _mirrored(gram: Tensor) -> Tensor:
    for start in range(0, len(gram), BAND):
        stop = start + BAND
        gram[start:stop, stop:] = gram[stop:, start:stop].T
    return gram


def lower_factor(symmetric: Tensor) -> Tensor:
    """The Cholesky factor of a positive definite matrix, in that matrix's own memory."""
    status = torch.empty((), dtype=torch.int32, device=symmetric.device)
    factor: Tensor = torch.linalg.cholesky_ex(symmetric.T, check_errors=True, out=(symmetric.T, status)).L
    return factor


def _solved_in_bands(factor: Tensor, first: int, right: Tensor) -> Tensor:
    """Solves `factor[first:, first:] @ x = right` in place. In one call, torch would copy that part of the factor."""
    for start in range(0, len(right), BAND):
        band = slice(first + start, first + start + BAND)
        own = right[start : start + BAND]
        own.addmm_(factor[band, first : first + start], right[:start], alpha=-1)
        own.copy_(torch.linalg.solve_triangular(factor[band, band], own, upper=False))
    return right
