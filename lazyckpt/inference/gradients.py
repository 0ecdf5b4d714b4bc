"""Makes products with lazily loaded matrices differentiable, and sums up how much each matrix's errors matter."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lazyckpt.errors import some
from lazyckpt.inference.apple_gpu import in_float64
from lazyckpt.inference.matrices import Matrix
from lazyckpt.inference.stash import Kept, Stash
from lazyckpt.inference.tally import InputTally

_ANCHOR = torch.zeros((), requires_grad=True)
"""An input that gives a function's output a gradient, whatever its other inputs are."""


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, box: list[Tensor], deliver: Callable[[Tensor], None]) -> Tensor:
        ctx.deliver = deliver
        return box.pop()  # As an argument, it would come back as a view that may not be changed in place.

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None, None]:
        ctx.deliver(*gradients)
        return None, None, None


def receiving(tensor: Tensor, deliver: Callable[[Tensor], None]) -> Tensor:
    """The same values as the start of a new autograd graph. Each gradient that reaches them is passed to `deliver`."""
    with torch.enable_grad():
        received: Tensor = _Receive.apply(_ANCHOR, [tensor.detach()], deliver)  # type: ignore[no-untyped-call]
    return received


class GradientSum:
    """The gradients that have reached one tensor, summed and stashed. It is false while there is none."""

    def __init__(self, stash: Stash) -> None:
        self._stash = stash
        self._kept: Kept | None = None

    def __bool__(self) -> bool:
        return self._kept is not None

    def add(self, gradient: Tensor) -> None:
        self._kept = self._stash.keep(gradient + self.take(gradient.device) if self else gradient)

    def take(self, device: torch.device) -> Tensor:
        kept, self._kept = self._kept, None
        assert kept
        return kept().to(device)


class _Product(torch.autograd.Function):
    """A product with a matrix that the graph does not hold, since the backward pass asks for it again."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, inputs: Tensor, forward: Any, backward: Any) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.through_matrix = backward
        outputs: Tensor = forward(inputs)
        return outputs.detach()  # A view could not be changed in place.

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor, None, None]:
        return None, ctx.through_matrix(*ctx.saved_tensors, *gradients), None, None


@dataclass
class Sensitivity:
    """How much one matrix's errors raise the KL divergence, as sums over the tokens.

    A token's *weight* is the sum over the outputs of their squared gradient times their row's mean square.
    """

    row_squares: Tensor
    """The mean square of the weights of each output."""
    outputs: Tensor
    """Each output's squared gradients."""
    inputs: Tensor
    """Each input's squares, times the token's weight."""
    inputs_first: bool
    """Whether the matrix is `[in, out]`."""


@dataclass
class Reading:
    """One tensor of inputs, of `[tokens, inputs]`, with the matrices that read it."""

    inputs: Tensor
    token_weights: Tensor
    """Summed over those matrices."""
    matrices: list[Matrix] = field(default_factory=list)


class GradientTally(InputTally):
    """Runs a layer's matmuls and lookups with gradients, and records each matrix's inputs and sensitivity.

    `twins` maps a stored output head to the embedding that it is tied to, under which it is then counted.
    """

    def __init__(self, stash: Stash, device: torch.device, twins: Mapping[Matrix, Matrix]) -> None:
        super().__init__(stash, device)
        self.twins = twins
        self.sensitivities: dict[Matrix, Sensitivity] = {}
        self._readings: dict[tuple[int, int], tuple[Tensor, Reading]] = {}
        """By the address and size of the inputs, with the tensor that keeps that address taken."""
        self._lookups: list[tuple[Matrix, Tensor, GradientSum]] = []

    def product(self, matrix: Matrix, inputs: Tensor, bias: Tensor | None, *, inputs_first: bool) -> Tensor:
        forward = partial(super().product, matrix, bias=bias, inputs_first=inputs_first)
        backward = partial(self._through_matrix, matrix, inputs_first=inputs_first)
        outputs: Tensor = _Product.apply(_ANCHOR, inputs, forward, backward)  # type: ignore[no-untyped-call]
        return outputs

    def rows(self, matrix: Matrix, ids: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return super().rows(matrix, ids)
        total = GradientSum(self.stash)
        self._lookups.append((matrix, ids.flatten().clone(), total))
        return receiving(super().rows(matrix, ids), total.add)

    def finish_products(self) -> None:
        """Call it after each backward pass, when all the matrices that read the same inputs have been through."""
        while self._readings:
            self._keep_reading(self._readings.pop(next(iter(self._readings)))[1])

    def finish_lookups(self) -> None:
        """Counts each lookup as a product in which the gradients are the inputs. Call it once those are complete."""
        while self._lookups:
            matrix, ids, total = self._lookups.pop(0)
            if total:
                gradients = total.take(self._device).reshape(len(ids), -1)
                sums = self._sums_of(matrix, inputs_first=False)
                sums.outputs += in_float64(torch.bincount(ids, minlength=len(sums.outputs)))
                sums.inputs += in_float64(sums.row_squares[ids] @ gradients.square())
                self._keep_reading(Reading(gradients, sums.row_squares[ids], [matrix]))

    def _keep_reading(self, reading: Reading) -> None:
        """A hook for a subclass that needs the inputs themselves."""

    def _keep_gradients(self, matrix: Matrix, gradients: Tensor) -> None:
        """A hook for a subclass that needs the gradients of a matrix's outputs, of `[tokens, outputs]`."""

    def _through_matrix(self, matrix: Matrix, inputs: Tensor, gradients: Tensor, *, inputs_first: bool) -> Tensor:
        rows = inputs.detach().reshape(-1, inputs.shape[-1])
        # Some mixtures give every token to every expert, as zeros where it was not chosen.
        is_chosen = (rows.amax(1) != 0) | (rows.amin(1) != 0)
        own = gradients.reshape(-1, gradients.shape[-1])
        if not own.is_cpu or not is_chosen.all():  # Asking a GPU would take longer than the product.
            own = own * is_chosen[:, None]
        sums = self._sums_of(matrix, inputs_first=inputs_first)
        squares = own.square()
        token_weights = squares @ sums.row_squares
        damaged = f"The gradients of {some(matrix.names)} hold NaN or infinity, so a weight is damaged."
        self._require(token_weights.isfinite().all(), damaged)
        sums.outputs += in_float64(squares.sum(0))
        del squares
        sums.inputs += in_float64(token_weights @ rows.square())
        unread = inputs, Reading(rows, torch.zeros_like(token_weights))
        _, reading = self._readings.setdefault((inputs.data_ptr(), inputs.numel()), unread)
        reading.token_weights += token_weights
        reading.matrices.append(matrix)
        self._keep_gradients(matrix, own)
        return self.backward_product(matrix, gradients, inputs_first=inputs_first)

    def _sums_of(self, matrix: Matrix, *, inputs_first: bool) -> Sensitivity:
        twin = self.twins.get(matrix, matrix)
        if twin not in self.sensitivities:
            pieces = [block.float().square().sum(int(not inputs_first)) for _, block in self.each_block(matrix)]
            width = matrix.shape[not inputs_first]
            row_squares = (torch.stack(pieces).sum(0) if inputs_first else torch.cat(pieces)) / width
            outputs, inputs = (in_float64(row_squares.new_zeros(count)) for count in (len(row_squares), width))
            self.sensitivities[twin] = Sensitivity(row_squares, outputs, inputs, inputs_first)
        return self.sensitivities[twin]
