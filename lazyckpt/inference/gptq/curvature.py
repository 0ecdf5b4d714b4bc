"""The Hessians of the KL divergence for a layer's matrices: one over their inputs, and one over their outputs."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lazyckpt.formats.importance import FEW_TOKENS
from lazyckpt.graph.device import HostArray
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
        self.output_peaks: dict[Matrix, float] = {}
        """The largest magnitude of any output of each chosen matrix."""
        self._chosen = chosen
        self._with_gradients = with_gradients
        self._token_power = token_power
        self._gradients: dict[Matrix, list[Kept]] = {}

    def product(self, matrix: Matrix, inputs: Tensor, bias: Tensor | None, *, inputs_first: bool) -> Tensor:
        outputs = super().product(matrix, inputs, bias, inputs_first=inputs_first)
        if matrix in self._chosen and outputs.numel():
            least, most = outputs.detach().aminmax()
            self.output_peaks[matrix] = max(self.output_peaks.get(matrix, 0.0), -float(least), float(most))
        return outputs

    def _keep_reading(self, reading: Reading) -> None:
        matrices = [self.twins.get(matrix, matrix) for matrix in reading.matrices]
        if not any(matrix in self._chosen for matrix in (*reading.matrices, *matrices)):
            return
        found = next(filter(None, map(self.sets.get, matrices)), None) or InputSet()
        for matrix in matrices:
            if self.sets.setdefault(matrix, found) is found:
                found.matrices[matrix] = None
        counted = reading.token_weights.nonzero()[:, 0]
        weights = reading.token_weights[counted] ** self._token_power
        rows = reading.inputs if len(counted) == len(reading.inputs) else reading.inputs[counted]
        found.inputs.append(self.stash.keep((rows * weights.sqrt()[:, None]).bfloat16()))
        found.tokens += len(counted)
        found.total_weight += float(weights.sum())
        if len(reading.inputs):
            peaks = torch.maximum(reading.inputs.amax(0), -reading.inputs.amin(0))
            found.peaks = np.maximum(found.peaks, peaks.cpu().numpy())

    def _keep_gradients(self, matrix: Matrix, gradients: Tensor) -> None:
        if matrix in self._with_gradients:
            self._gradients.setdefault(matrix, []).append(self.stash.keep(gradients.bfloat16()))

    def output_hessians(self, matrix: Matrix, blocks: Sequence[HostArray]) -> list[Tensor]:
        """For each block of a matrix's outputs, the sum of their gradients' outer products. Empty if none were kept."""
        if matrix not in self._gradients:
            return []
        grams = [torch.zeros(len(block), len(block), device=self._device) for block in blocks]
        for gradients in _joined(self._gradients[matrix]):
            for gram, block in zip(grams, blocks, strict=True):
                is_run = (np.diff(block) == 1).all()
                own = gradients[:, block[0] : block[-1] + 1] if is_run else gradients[:, torch.from_numpy(block)]
                _add_lower_triangle(gram, own.to(self._device, torch.float32))
        return [_mirrored(gram).cpu() for gram in grams]

    def column_energies(self, matrices: Sequence[Matrix]) -> Tensor:
        """For each input of these `[out, in]` matrices, its squared weights times their outputs' squared gradients."""
        pieces = (
            self.sensitivities[matrix].outputs[rows].float() @ block.float().square()
            for matrix in matrices
            for rows, block in self.each_block(matrix)
        )
        return torch.stack(list(pieces)).sum(0).cpu()


class Columns(NamedTuple):
    """The order in which GPTQ rounds a matrix's columns, from the last, and how it passes their errors on."""

    order: HostArray
    """The columns of a group stay together."""
    feedback: HostArray
    """At `[j, k]`, for k after j in that order: the share of column k's error that column j takes on."""
    pivots: HostArray
    """In that order: how much the error that is left in each column counts."""


class InputHessian:
    """The damped Hessian of the inputs of some matrices. `importance` stands in for the tokens that it did not see."""

    def __init__(self, found: InputSet | None, importance: Tensor, device: torch.device) -> None:
        width = len(importance)
        self._gram = gram = torch.zeros(width, width, device=device)
        tokens = found.tokens if found and found.total_weight else 0
        if found and tokens:
            for rows in _joined(found.inputs):
                _add_lower_triangle(gram, rows.to(device, torch.float32))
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
        return Columns(order, upper.div_(roots[:, None]).cpu().contiguous().numpy(), roots.square().cpu().numpy())


def _median(values: Tensor) -> float:
    """The median of the positive values, or 0 if there is none."""
    positive = values[values > 0]
    return float(positive.median()) if len(positive) else 0.0


def _joined(pieces: Sequence[Kept]) -> Iterator[Tensor]:
    """Yields stashed rows in runs that make an efficient product, since an expert gets few from each batch."""
    run: list[Tensor] = []
    for number, kept in enumerate(pieces, 1):
        run.append(kept())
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
