"""A tensor that stands in a model for a large parameter, and hands each use of it to the current `Weights`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lazyckpt.inference.matrices import Matrix
from lazyckpt.inference.weights import Weights

_DESCRIBING = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "requires_grad", "is_meta")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__, Tensor.__hash__),
}
_PRODUCTS = {torch.matmul, torch.mm, Tensor.matmul, Tensor.__matmul__}
_CONVERSIONS = {Tensor.to, Tensor.float, Tensor.type, Tensor.detach}
_TRANSPOSES = {Tensor.T.__get__, Tensor.t}  # type: ignore[attr-defined]


class Deferred(Tensor):
    """A placeholder tensor for a large parameter, which loads the real weights on use. Its own values are NaN."""

    matrices: Sequence[Matrix]
    """The parameter's one matrix, or one for each expert."""
    is_transposed: bool
    weights: Callable[[], Weights]

    @staticmethod
    def of(
        matrices: Sequence[Matrix], shape: Sequence[int], device: torch.device, weights: Callable[[], Weights]
    ) -> "Deferred":
        tensor = torch.full((), torch.nan, device=device).expand(*shape).as_subclass(Deferred)
        tensor.matrices = matrices
        tensor.is_transposed = False
        tensor.weights = weights
        return tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _DESCRIBING:
            return super().__torch_function__(function, types, args, kwargs)  # type: ignore[no-untyped-call]
        result = _without_loading_whole(function, args, kwargs)
        if result is not None:
            return result
        return function(*_loaded(args), **{key: _loaded(value) for key, value in kwargs.items()})

    def times(self, inputs: Tensor, bias: Tensor | None, *, inputs_first: bool) -> Tensor:
        if self.ndim == 2:
            return self.weights().product(
                self.matrices[0], inputs, bias, inputs_first=inputs_first != self.is_transposed
            )
        pairs = zip(self.matrices, inputs, strict=True)
        return torch.stack(
            [self.weights().product(matrix, rows, None, inputs_first=inputs_first) for matrix, rows in pairs]
        )

    def expert(self, number: int) -> "Deferred":
        return Deferred.of([self.matrices[number]], self.shape[1:], self.device, self.weights)

    def transposed(self) -> "Deferred":
        transposed = Deferred.of(self.matrices, self.shape[::-1], self.device, self.weights)
        transposed.is_transposed = not self.is_transposed
        return transposed

    def loaded(self) -> Tensor:
        values = [self.weights().whole(matrix) for matrix in self.matrices]
        if self.ndim == 3:
            return torch.stack(values)
        return values[0].T if self.is_transposed else values[0]


def _without_loading_whole(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """Runs a matmul, embedding lookup or view on a lazily loaded weight block by block. None for other operations."""
    match args:
        case [Deferred(ndim=3) as stack, int() | Tensor(ndim=0) as number] if function is Tensor.__getitem__:
            return stack.expert(int(number))
        case [Deferred(ndim=2) as weight] if function in _TRANSPOSES:
            return weight.transposed()
        case [Deferred() as weight, *rest]:
            sample = torch.empty(0, device=weight.device)
            is_unchanged = function in _CONVERSIONS and function(sample, *rest, **kwargs) is sample
            return weight if is_unchanged else None
        case [inputs, Deferred(ndim=2) as weight, *rest] if function is functional.linear:
            return weight.times(inputs, rest[0] if rest else kwargs.get("bias"), inputs_first=False)
        case [inputs, Deferred(ndim=2) as weight] if function in _PRODUCTS:
            return weight.times(inputs, None, inputs_first=True)
        case [bias, inputs, Deferred(ndim=2) as weight] if function is torch.addmm and not kwargs:
            return weight.times(inputs, bias, inputs_first=True)
        case [inputs, Deferred(ndim=3) as stack] if function is torch.bmm:
            return stack.times(inputs, None, inputs_first=True)
        case [ids, Deferred() as table] if function is functional.embedding and kwargs.get("max_norm") is None:
            return table.weights().rows(table.matrices[0], ids)
    return None


def _loaded(value: Any) -> Any:
    if isinstance(value, Deferred):
        return value.loaded()
    if type(value) in (tuple, list):
        return type(value)(map(_loaded, value))
    return value
