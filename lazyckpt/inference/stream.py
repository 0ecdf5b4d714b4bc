"""Takes batches through a model's own forward pass in step, so that each layer is loaded once for all of them.

Each batch runs in a thread that stops before every layer. Only one thread runs at a time.
"""

import contextvars
import threading
import weakref
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from lazyckpt.errors import RefusedError
from lazyckpt.inference.gpu_memory import GpuMemory, LayerUpload
from lazyckpt.inference.network import Network
from lazyckpt.inference.stash import Kept, Stash
from lazyckpt.inference.weights import Weights
from lazyckpt.storage import system
from lazyckpt.storage.sizes import KIB

_WORTH_STASHING = 64 * KIB
LOGITS_AT_ONCE = 1 << 23


class _Stop(BaseException):
    """Raised to end a batch's forward pass early. As a BaseException, a model's `except Exception` misses it."""


class _Batch(threading.Thread):
    def __init__(
        self,
        network: Network,
        ids: Tensor,
        stash: Stash,
        running: Callable[[], AbstractContextManager[None]],
        finishing: Callable[[Tensor], None],
    ) -> None:
        """The forward pass runs within `running`, and gives its last hidden states to `finishing`."""
        super().__init__(daemon=True)
        self._running = running
        self._finishing = finishing
        self.ids = ids
        self.layer: int | None = None
        """The layer that the batch waits for. None once it has passed them all."""
        self.hidden: Kept
        """The batch's last hidden states, after the final norm."""
        self.output_class: type
        self._network = network
        self._stash = stash
        self._may_run = threading.Semaphore(0)
        self._has_stopped = threading.Semaphore(0)
        self._error: BaseException | None = None
        self._call: tuple[Sequence[Any], dict[str, Any]] = (), {}
        self._reply: Any = None
        self._states: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        """The large tensors that were given to any layer, for as long as the model's code holds them."""
        self._stashed: dict[int, Kept] = {}
        self._driver_context = contextvars.copy_context()

    def run(self) -> None:
        self._driver_context.run(self._run_model)

    def _run_model(self) -> None:
        self._may_run.acquire()
        try:
            torch.set_num_threads(1)  # Or each of these threads would start a pool of its own.
            with self._running():
                self._network.model(input_ids=self.ids.to(self._network.device), use_cache=False)
        except _Stop:
            pass
        except BaseException as error:
            self._error = error
        self.layer = None
        self._call = (), {}
        self._has_stopped.release()

    def wait_for(self, layer: int, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Pauses this batch's forward pass until the main thread has run the layer for it, and returns the output."""
        self.layer = layer
        self._call = args, kwargs
        self._has_stopped.release()
        self._may_run.acquire()
        reply = self._reply
        self._reply = None
        if reply is _Stop:
            raise _Stop
        return reply

    def finish(self, output: Any) -> NoReturn:
        """Saves this batch's final hidden states, and ends its forward pass before the output head."""
        self.hidden = self._stash.keep(output[0])
        self.output_class = type(output)
        self._finishing(output[0])
        raise _Stop

    def resume(self, reply: Any) -> None:
        """Lets the batch's forward pass run up to its next layer, then stashes its large activations."""
        self._reply = reply
        del reply
        # Before the first layer and after the last, the thread computes, and its own heap would keep what that frees.
        if self.layer in (None, len(self._network.layers) - 1):
            system.keep_heaps_small()
        self._may_run.release()
        self._has_stopped.acquire()
        system.reuse_freed_memory()
        if self._error:
            raise self._error
        self._stashed = {}
        self._states.update({id(tensor): tensor for tensor in _tensors_in(self._call) if self._is_state(tensor)})
        self._stashed = {key: self._stash.keep(tensor) for key, tensor in self._states.items()}
        for tensor in self._states.values():
            tensor.data = tensor.new_empty(0)

    def abandon(self) -> None:
        self._reply = _Stop
        self._may_run.release()

    def call(self, layer: Callable[..., Any]) -> Any:
        """Runs a layer, with the batch's stashed activations back in place."""
        for key, tensor in self._states.items():
            tensor.data = self._stashed[key]().to(tensor.device, copy=True)
        args, kwargs = self._call
        with self._network.running():
            return layer(*args, **kwargs)

    def _is_state(self, tensor: Tensor) -> bool:
        """Whether a tensor is a large activation of this batch, and not one of the model's own."""
        if type(tensor) is not Tensor or tensor.nbytes < _WORTH_STASHING or not tensor.is_contiguous():
            return False
        return id(tensor) in self._states or not self._network.owns(tensor)


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)


class HiddenStates:
    """Runs all batches through a model one layer at a time. `outside` computes the embedding and output head."""

    def __init__(
        self, network: Network, batches: Sequence[Tensor], outside: Weights, gpu: GpuMemory | None = None
    ) -> None:
        self._network = network
        self._gpu = gpu
        self._uploads: dict[int, LayerUpload] = {}
        self._outside = outside
        self.stash = outside.stash
        self.device = network.device
        self._batches = [
            _Batch(
                network, ids, outside.stash, partial(self._running_batch, number), partial(self._finish_batch, number)
            )
            for number, ids in enumerate(batches)
        ]

    def __enter__(self) -> Self:
        _intercept(self._network)
        self._network.weights = self._outside
        try:
            for batch in self._batches:
                batch.start()
                batch.resume(None)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        for batch in self._batches:
            if batch.is_alive():
                batch.abandon()
                batch.join()
        self._release_uploads()

    def layers(self) -> Iterator[int]:
        """Yields each decoder layer's index, with its norms and biases loaded. Call `advance` before the next."""
        while (layer := self._next_layer()) is not None:
            with self._holding(layer, layer + 1):
                yield layer

    def advance(self, weights: Weights) -> None:
        """Runs the current layer on every batch, and moves each batch on to the next layer."""
        for number, batch in enumerate(self._batches):
            output = [self._run(number, weights)]
            self._network.weights = self._outside
            batch.resume(output.pop())  # Nothing here may hold it while it is stashed.

    def logits(self, number: int) -> Iterator[Tensor]:
        """Yields the logits of a batch that has passed all layers, in pieces of `[tokens, vocabulary]`."""
        for ids, states in self.last_hidden_states(number):
            yield self.logits_of(number, ids, states)

    def shrink(self) -> None:
        """Moves the last hidden states to a scratch file of their own, so that the last layer's can be deleted."""
        self._release_uploads()
        self.stash.next_layer()
        for batch in self._batches:
            batch.hidden = self.stash.keep(batch.hidden())

    def last_hidden_states(self, number: int, piece: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields a batch's ids and last hidden states, `piece` tokens at a time, or as many as whole logits allow."""
        batch = self._batches[number]
        piece = piece or max(1, LOGITS_AT_ONCE // self._network.vocabulary)
        pieces = (torch.split(tensor.to(self.device).flatten(0, 1), piece) for tensor in (batch.ids, batch.hidden()))
        yield from zip(*pieces, strict=True)

    def logits_of(self, number: int, ids: Tensor, states: Tensor) -> Tensor:
        """Computes logits with the model's own code, which may scale or cap them after the head."""
        network = self._network
        network.weights = self._outside
        trunk_output = self._batches[number].output_class(last_hidden_state=states[None])
        with (
            with_forward(network.trunk, lambda *args, **kwargs: trunk_output),
            network.running(with_gradients=states.requires_grad),
        ):
            logits: Tensor = network.model(input_ids=ids[None], use_cache=False).logits
        return logits.squeeze(0)

    @contextmanager
    def _holding(self, layer: int, following: int) -> Iterator[None]:
        """Loads a layer's small parameters. On a GPU, it starts to upload its matrices, and those of the next."""
        self.stash.next_layer()
        system.return_freed_memory()
        if self._gpu:
            has_next = self._gpu.looks_ahead and 0 <= following < len(self._network.layers)
            wanted = (layer, following) if has_next else (layer,)
            self._release_uploads(but_for=wanted)
            for each in wanted:
                if each not in self._uploads:
                    self._uploads[each] = self._gpu.start_upload(self._network.loaded_bytes(each))
        with self._network.holding(layer):
            yield

    def _release_uploads(self, but_for: Container[int] = ()) -> None:
        for layer in [layer for layer in self._uploads if layer not in but_for]:
            self._uploads.pop(layer).release()

    def _compute_with(self, weights: Weights, layer: int) -> None:
        weights.upload = self._uploads.get(layer)
        self._network.weights = weights

    def _run(self, number: int, weights: Weights) -> Any:
        batch = self._batches[number]
        assert batch.layer is not None
        self._compute_with(weights, batch.layer)
        return batch.call(partial(self._call_layer, number, self._network.layers[batch.layer].forward))

    def _running_batch(self, number: int) -> AbstractContextManager[None]:
        """The context of a batch's forward pass. This and the next two are hooks for a subclass that records it."""
        return self._network.running()

    def _call_layer(self, number: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    def _finish_batch(self, number: int, hidden: Tensor) -> None:
        pass

    def _next_layer(self) -> int | None:
        layers = {batch.layer for batch in self._batches}
        if len(layers) > 1:
            raise RefusedError("This model takes texts through different layers, so it cannot run one at a time.")
        return layers.pop()


def _intercept(network: Network) -> None:
    """Patches `forward` so that a batch's thread pauses before each decoder layer, and ends before the head."""

    def stopping(number: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        thread = threading.current_thread()
        return thread.wait_for(number, args, kwargs) if isinstance(thread, _Batch) else forward(*args, **kwargs)

    def finishing(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        thread = threading.current_thread()
        output = forward(*args, **kwargs)
        return thread.finish(output) if isinstance(thread, _Batch) else output

    if "forward" in vars(network.trunk):
        return
    network.trunk.forward = partial(finishing, network.trunk.forward)
    for number, layer in enumerate(network.layers):
        layer.forward = partial(stopping, number, layer.forward)


@contextmanager
def with_forward(module: Any, forward: Callable[..., Any]) -> Iterator[None]:
    """Replaces a module's `forward` for the length of the block."""
    own = module.forward
    module.forward = forward
    try:
        yield
    finally:
        module.forward = own
