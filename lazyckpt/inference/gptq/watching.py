"""Learns what a layer's matrices read, in the original model and in the one that is being quantized."""

import operator
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lazyckpt.inference.matrices import Matrix, Replaced
from lazyckpt.inference.stash import Kept, Stash
from lazyckpt.inference.tally import InputTally
from lazyckpt.inference.weights import Weights

_SUMS = {torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__radd__, Tensor.__iadd__}


class _ResidualFinder(TorchFunctionMode):
    """A torch mode that captures the residual stream, as the tensor to which a linear layer's output is added."""

    def __init__(self, attending: Callable[[Callable[[], Tensor]], Tensor] = operator.call) -> None:
        """Sets up the torch function mode. `attending` wraps each attention call, so that its result can be cached."""
        self._attending = attending
        self._awaited: tuple[Tensor, Callable[[Tensor], None]] | None = None

    def await_sum(self, output: Tensor, then: Callable[[Tensor], None]) -> None:
        self._awaited = output, then

    def give_up(self) -> None:
        self._awaited = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.scaled_dot_product_attention:
            return self._attending(partial(function, *args, **(kwargs or {})))
        if self._awaited and function in _SUMS and not kwargs and all(type(each) is Tensor for each in args):
            output, then = self._awaited
            others = [each for each in args if _identity(each) != _identity(output)]
            if len(others) == 1 and others[0].shape[-1:] == output.shape[-1:] and others[0].numel() == output.numel():
                self.give_up()
                then(others[0])
        return function(*args, **(kwargs or {}))


def _identity(tensor: Tensor) -> tuple[int, int]:
    """A key that is equal for views of all of one tensor, while that tensor is alive."""
    return tensor.data_ptr(), tensor.numel()


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


@dataclass
class InputSet:
    """Matrices that share one input, such as q, k and v, with the original model's activations for them."""

    matrices: list[Matrix]
    by_outputs: bool = False
    """Whether the drift is measured at the outputs, which is cheaper for one matrix that narrows its input."""
    originals: dict[int, Kept] = field(default_factory=dict)
    """The original model's inputs in each batch, or its outputs if `by_outputs`."""
    residuals: dict[int, Kept] = field(default_factory=dict)
    """The residual stream that the first matrix's outputs were added to in each batch, if there is one."""


class OriginalPass(InputTally):
    """Runs a decoder layer with unquantized weights, and saves the inputs of the matrices that GPTQ will quantize."""

    def __init__(self, stash: Stash, device: torch.device, chosen: Container[Matrix], experts: Container[Matrix]):
        super().__init__(stash, device)
        self.sets: list[InputSet] = []
        """The sets of matrices that share an input, in the order in which the layer reaches them."""
        self.expert_inputs: dict[Matrix, list[Kept]] = {}
        self._chosen = chosen
        self._experts = experts
        self._set_of: dict[Matrix, InputSet] = {}
        self._batch = -1
        self._read: list[tuple[Tensor, InputSet]] = []
        self.context = self._sums = _ResidualFinder()

    def start_batch(self, number: int) -> None:
        self._batch = number
        self._read = []
        self._sums.give_up()

    def product(self, matrix: Matrix, inputs: Tensor, bias: Tensor | None, *, inputs_first: bool) -> Tensor:
        self._sums.give_up()
        output = super().product(matrix, inputs, bias, inputs_first=inputs_first)
        if matrix not in self._chosen:
            return output
        if matrix in self._experts:
            rows = _rows(inputs)
            # An expert may be given many tokens, so they are kept as narrow as the model would run them.
            self.expert_inputs.setdefault(matrix, []).append(self.stash.keep(rows[rows.any(1)].bfloat16()))
            return output
        own = self._set_of.get(matrix) or self._set_for(matrix, inputs, output)
        if matrix is own.matrices[0] and self._batch not in own.originals:
            own.originals[self._batch] = self._keep_rows(output if own.by_outputs else inputs)
            if matrix.is_plain:
                self._sums.await_sum(output, lambda other: own.residuals.update({self._batch: self._keep_rows(other)}))
        return output

    def _keep_rows(self, tensor: Tensor) -> Kept:
        return self.stash.keep(_rows(tensor))

    def _set_for(self, matrix: Matrix, inputs: Tensor, output: Tensor) -> InputSet:
        own = next((known for tensor, known in self._read if _identity(tensor) == _identity(inputs)), None)
        if own is None:
            own = InputSet([], by_outputs=matrix.is_plain and output.shape[-1] < inputs.shape[-1])
            self.sets.append(own)
            if not own.by_outputs:
                self._read.append((inputs, own))
        own.matrices.append(matrix)
        self._set_of[matrix] = own
        return own


class Reached(NamedTuple):
    """The activations captured at the matrix that GPTQ quantizes next: its inputs, outputs and residual stream."""

    inputs: Tensor
    outputs: Tensor | None = None
    """The unquantized matrix's outputs for these inputs, if its set measures drift at the outputs."""
    residual: Tensor | None = None


class _StopLayer(BaseException):
    """The exception that ends a partial run of a layer. A model's `except Exception` does not catch it."""


class QuantizedPass(Weights):
    """Runs a layer with the matrices that GPTQ has quantized so far, to capture the next matrix's inputs.

    The layer is rerun up to each matrix in turn, so matmul and attention results are cached between those runs.
    """

    def __init__(self, stash: Stash, device: torch.device, replaced: Replaced) -> None:
        super().__init__(stash, device, replaced, is_exact=False)
        self._unquantized = Weights(stash, device, is_exact=False)
        self._goal: InputSet | None = None
        self._reached: Reached | None = None
        self._results: dict[tuple[int, int], Kept] = {}
        self._batch = 0
        self._result_count = 0
        self.context = self._sums = _ResidualFinder(attending=self._remembered)

    def start_batch(self, number: int) -> None:
        self._batch = number
        self._result_count = 0

    def forget(self) -> None:
        super().forget()
        self._unquantized.forget()
        self._results.clear()

    def run_to(self, goal: InputSet, run_layer: Callable[[Weights], Any]) -> Reached | None:
        """Runs a layer until it uses a matrix of `goal`, and returns the activations there, or None."""
        self._goal = goal
        try:
            run_layer(self)
        except _StopLayer:
            pass
        finally:
            self._goal = None
            self._sums.give_up()
        reached = self._reached
        self._reached = None
        return reached

    def product(self, matrix: Matrix, inputs: Tensor, bias: Tensor | None, *, inputs_first: bool) -> Tensor:
        if self._reached:
            raise _StopLayer
        if self._goal is None or matrix not in self._goal.matrices:
            return self._remembered(partial(super().product, matrix, inputs, bias, inputs_first=inputs_first))
        if self._goal.by_outputs:
            output = self._unquantized.product(matrix, inputs, bias, inputs_first=inputs_first)
            self._reached = Reached(_rows(inputs), _rows(output).clone())
        else:
            output = inputs.new_zeros((*inputs.shape[:-1], matrix.shape[inputs_first]))
            self._reached = Reached(_rows(inputs))
        if not self._goal.residuals:
            raise _StopLayer
        self._sums.await_sum(output, self._take_residual)
        return output

    def _remembered(self, compute: Callable[[], Tensor]) -> Tensor:
        """Computes a product or attention, or returns it from an earlier partial run of the same batch."""
        if self._reached:
            raise _StopLayer
        self._result_count += 1
        key = self._batch, self._result_count
        if key in self._results:
            return self._results[key]().to(self._device, copy=True)
        result = compute()
        if self._goal is not None:
            self._results[key] = self.stash.keep(result)
        return result

    def _take_residual(self, residual: Tensor) -> None:
        assert self._reached
        self._reached = self._reached._replace(residual=_rows(residual))
        raise _StopLayer
