"""Backpropagation through a model one layer at a time, so that each layer is loaded once for all batches.

The forward pass runs each layer without gradients, and stashes its inputs. What the model's own code does between the
layers is in autograd's graph as usual, and that graph is cut at each layer. Going back, a layer is run again on its
stashed inputs, now with gradients, and those of its inputs are sent on through the graph to the layers before it.
"""

import copy
import functools
import weakref
from collections.abc import Callable, Container, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from lazyckpt.inference.gpu_memory import GpuMemory
from lazyckpt.inference.gradients import GradientSum, GradientTally, receiving
from lazyckpt.inference.network import Network
from lazyckpt.inference.stash import Kept, Stash
from lazyckpt.inference.stream import HiddenStates

_SHIFTS = 1 << 16


class _Send(torch.autograd.Function):
    """Ends a branch of the graph in a scalar. Backpropagating from it gives the branch the gradient in `box`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, box: list[Tensor]) -> Tensor:
        ctx.box = box
        return tensor.new_zeros(())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return ctx.box.pop(), None


class _Sender:
    """Backpropagates from a tensor of the forward pass, without holding on to its values."""

    def __init__(self, tensor: Tensor) -> None:
        self._box: list[Tensor] = []
        with torch.enable_grad():
            self._end: Tensor = _Send.apply(tensor, self._box)  # type: ignore[no-untyped-call]

    def send(self, gradient: Tensor) -> None:
        self._box.append(gradient)
        torch.autograd.backward(self._end, retain_graph=True)  # Another layer may have read the same tensor.


@dataclass
class _Input:
    """A tensor that a layer was given: its stashed values, and the way back from it if it has a gradient."""

    kept: Kept
    device: torch.device
    sender: _Sender | None


@dataclass
class _Call:
    """One batch's run of one layer: its arguments with an `_Input` for each tensor, and its outputs' gradients."""

    arguments: tuple[Sequence[Any], dict[str, Any]]
    gradients: list[GradientSum] = field(default_factory=list)


def logit_gradients(logits: Tensor, first_token: int) -> Tensor:
    """Random gradients for `[tokens, vocabulary]` logits, whose covariance is the curvature of the KL divergence.

    That is `diag(p) - p pᵀ`, as for sampled labels, but with less noise. They follow from each token's position.
    """
    probabilities = logits.softmax(-1)
    noise = probabilities.sqrt().mul_(_signs(first_token, logits))
    return noise.addcmul_(probabilities, noise.sum(-1, keepdim=True), value=-1)


def _signs(first_token: int, like: Tensor) -> Tensor:
    """A row of random signs for each token, which is a window of one table, since drawing each is slow."""
    shifts = torch.randint(_SHIFTS, like.shape[:1], generator=torch.Generator().manual_seed(first_token))
    # CUDA has read the source when such a copy returns. Apple's GPU would read it later, after it has been freed.
    shifts = shifts.to(like.device, non_blocking=not like.is_mps)
    return _sign_table(like.shape[1], like.device).unfold(0, like.shape[1], 1)[shifts]


@functools.lru_cache(maxsize=2)
def _sign_table(width: int, device: torch.device) -> Tensor:
    bits = torch.randint(2, (width + _SHIFTS,), generator=torch.Generator().manual_seed(0))
    return (2 * bits - 1).to(device, torch.float32)


class Backpropagation(HiddenStates):
    """Runs batches through a model a layer at a time, and the first `count` of them back.

    `tape` keeps every layer's inputs in between.
    """

    def __init__(
        self,
        network: Network,
        batches: Sequence[Tensor],
        outside: GradientTally,
        tape: Stash,
        count: int,
        gpu: GpuMemory | None = None,
    ) -> None:
        super().__init__(network, batches, outside, gpu)
        self._outside_tally = outside
        self._tape = tape
        self._count = count
        self._calls: list[tuple[int, list[_Call]]] = []
        """Each layer that ran, in order, with its call for each batch."""
        self._last_states: dict[int, _Sender] = {}
        self._unchanged: list[dict[int, tuple[weakref.ref[Tensor], int, Kept]]] = [{} for _ in batches]
        """What each batch's last layer was given, so that a mask or a rotary table is stashed only once."""

    def layers(self) -> Iterator[int]:
        for layer in super().layers():
            self._tape.next_layer()
            self._calls.append((layer, []))
            yield layer

    def start_at_head(self) -> None:
        """Sends each batch's gradients from the predictions back to the last layer. Call it after all layers."""
        first_token = 0
        for number in range(self._count):
            gradients = []
            for ids, states in self.last_hidden_states(number):
                gradients.append(self._gradient_of(ids, states, number, first_token))
                self._outside_tally.finish_products()
                first_token += len(ids)
            self._send(self._last_states.pop(number), torch.cat(gradients).view(*self._batches[number].ids.shape, -1))

    def layers_backward(self) -> Iterator[int]:
        """Yields each layer's index from the last, with its norms and biases loaded. Call `retreat` before the next."""
        while self._calls:
            layer = self._calls[-1][0]
            with self._holding(layer, layer - 1):
                yield layer
        self._release_uploads()
        self._outside_tally.finish_lookups()

    def retreat(self, tally: GradientTally) -> None:
        """Runs the current layer again on every batch, and backpropagates through it. `tally` sees each product."""
        layer, calls = self._calls.pop()
        while calls:
            self._compute_with(tally, layer)
            received = self._replay(self._network.layers[layer].forward, calls.pop(0))
            tally.finish_products()
            tally.finish_lookups()
            for sender, gradients in received:
                if gradients:
                    self._send(sender, gradients.pop())
        self._network.weights = self._outside  # Or the tally would keep its weights beside those of the next layers.

    @contextmanager
    def _running_batch(self, number: int) -> Iterator[None]:
        with self._network.running(with_gradients=number < self._count), saved_tensors_hooks(self._stashed, _unstashed):
            yield

    def _stashed(self, tensor: Tensor) -> _Input:
        return _Input(self._tape.keep(tensor), tensor.device, None)

    def _finish_batch(self, number: int, hidden: Tensor) -> None:
        if number < self._count:
            self._last_states[number] = _Sender(hidden)

    def _call_layer(self, number: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if number >= self._count:
            return forward(*args, **kwargs)
        earlier, given = self._unchanged[number], {}

        def record(tensor: Tensor) -> _Input:
            reference, version, kept = earlier.get(id(tensor), (lambda: None, 0, None))
            if kept is None or reference() is not tensor or version != tensor._version:
                kept = self._tape.keep(tensor)
            given[id(tensor)] = weakref.ref(tensor), tensor._version, kept
            return _Input(kept, tensor.device, _Sender(tensor) if tensor.requires_grad else None)

        def cut(tensor: Tensor) -> Tensor:
            call.gradients.append(GradientSum(self.stash))
            return receiving(tensor, call.gradients[-1].add)

        call = _Call(_mapped((args, kwargs), Tensor, record))
        self._calls[-1][1].append(call)
        self._unchanged[number] = given
        return _with_outputs_mapped(forward(*args, **kwargs), [*args, *kwargs.values()], given, cut)

    def _replay(self, forward: Callable[..., Any], call: _Call) -> list[tuple[_Sender, list[Tensor]]]:
        """Backpropagates through one call of a layer. Returns each input's sender, and its gradient if it got one."""
        received: list[tuple[_Sender, list[Tensor]]] = []
        given: dict[int, Tensor] = {}
        outputs: list[Tensor] = []

        def restore(stashed: _Input) -> Tensor:
            tensor = _unstashed(stashed)
            if stashed.sender:
                received.append((stashed.sender, []))
                tensor = receiving(tensor, received[-1][1].append)
            given[id(tensor)] = tensor
            return tensor

        def collect(tensor: Tensor) -> Tensor:
            outputs.append(tensor)
            return tensor

        with self._network.running(with_gradients=True):
            args, kwargs = _mapped(call.arguments, _Input, restore)
            _with_outputs_mapped(forward(*args, **kwargs), [*args, *kwargs.values()], given, collect)
            pairs = zip(outputs, call.gradients, strict=True)
            used = [(output, total.take(output.device)) for output, total in pairs if total and output.requires_grad]
            torch.autograd.backward([output for output, _ in used], [gradient for _, gradient in used])
        return received

    def _gradient_of(self, ids: Tensor, states: Tensor, number: int, first_token: int) -> Tensor:
        """The gradient of some tokens' last hidden states. Without a head, all their directions count alike."""
        if not self._network.has_head:
            return _signs(first_token, states)
        with self._network.running(with_gradients=True):
            states = states.detach().requires_grad_()
            logits = self.logits_of(number, ids, states)
            torch.autograd.backward(logits, logit_gradients(logits.detach(), first_token))
        assert states.grad is not None
        return states.grad

    def _send(self, sender: _Sender, gradient: Tensor) -> None:
        with self._network.running():
            sender.send(gradient)
        self._outside_tally.finish_products()


def _unstashed(stashed: _Input) -> Tensor:
    return stashed.kept().to(stashed.device, copy=True)


def _mapped(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """A copy of nested tuples, lists and dicts in which `function` has replaced each object of exactly this type."""
    if type(value) is kind:
        return function(value)
    if isinstance(value, MutableMapping):
        changed = copy.copy(value)
        for key, item in value.items():
            changed[key] = _mapped(item, kind, function)
        return changed
    if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
        return getattr(value, "_make", type(value))([_mapped(item, kind, function) for item in value])
    return value


def _with_outputs_mapped(
    result: Any, arguments: Sequence[Any], given: Container[int], function: Callable[[Tensor], Tensor]
) -> Any:
    """Replaces each float tensor that a layer returned, or left for later layers in a dict or list of its arguments."""

    def of_floats(tensor: Tensor) -> Tensor:
        return function(tensor) if tensor.is_floating_point() else tensor

    for shared in arguments:
        if isinstance(shared, MutableMapping | list):
            for key in list(shared) if isinstance(shared, MutableMapping) else range(len(shared)):
                shared[key] = _mapped(shared[key], Tensor, lambda one: one if id(one) in given else of_floats(one))
    return _mapped(result, Tensor, of_floats)
