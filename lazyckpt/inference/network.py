"""A transformers model that holds no weight, and is given a checkpoint's one layer at a time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lazyckpt.engine.progress import stage
from lazyckpt.errors import LazyCkptError, RefusedError, some
from lazyckpt.graph.evaluate import upstream
from lazyckpt.graph.stored import Stored
from lazyckpt.inference import private
from lazyckpt.inference.deferred import Deferred
from lazyckpt.inference.matrices import Matrix, Sources
from lazyckpt.inference.weights import Weights
from lazyckpt.loaders.transformers.meta import offline_and_quiet, vetted
from lazyckpt.model import Component
from lazyckpt.model.configs import with_quantization_config
from lazyckpt.storage.source import ByteSource

_ANY_LENGTH = 1 << 20


class Network:
    """A transformers model built on the meta device, which loads a checkpoint's weights one layer at a time."""

    def __init__(self, component: Component) -> None:
        with stage("Building the model in transformers"):
            self.model = _build(component)
        self.architecture = component.architecture
        self._tensors = component.tensors
        self._stack_name, self.layers = _layer_stack(self.model)
        self.trunk = self.model.get_submodule(self._stack_name.rpartition(".")[0])
        """The language model without its head: it runs the layers, and what comes between them."""
        self.weights: Weights
        """The `Weights` that every deferred parameter computes with. Whoever runs the model sets it."""
        self.device = torch.device("cpu")
        self._empty: dict[str, Tensor] = self.model.state_dict(keep_vars=True)
        self._slots = [slots for module in self.model.modules() for slots in (module._parameters, module._buffers)]
        routes = private.routes_of(self.model, component.tensors)
        self._sources = Sources(self.model, component, routes)
        self._routes = routes
        self._origins = _origins(self._empty, routes)
        self._refuse_missing_or_misshapen(component, routes)
        self.matrices: dict[str, Sequence[Matrix]] = {}
        """The matrices of each large parameter, by its name."""
        for name, origin in self._origins.items():
            if matrices := self.matrices.get(origin) or self._as_matrices(origin):
                self.matrices[name] = matrices
        shared: dict[int, Matrix] = {}
        single = ((id(self._empty[name]), own[0]) for name, own in self.matrices.items() if len(own) == 1)
        self.tied_heads = {one: first for key, one in single if (first := shared.setdefault(key, one)) is not one}
        """Maps each stored matrix that the config ties to an earlier one, as a head to its embedding, to that one."""
        stacks = [matrices for name, matrices in self.matrices.items() if self._empty[name].ndim == 3]
        self._expert_counts = {matrix: len(stack) for stack in stacks for matrix in stack}

    @property
    def byte_sources(self) -> set[ByteSource]:
        """The sources from which the weights are read or computed."""
        return {link.source for link in upstream(self._tensors.values()) if isinstance(link, Stored)}

    @property
    def vocabulary(self) -> int:
        size: int = self.model.get_input_embeddings().weight.shape[0]
        return size

    @property
    def positions(self) -> int:
        """The longest sequence that the model takes."""
        return getattr(self.model.config.get_text_config(), "max_position_embeddings", None) or _ANY_LENGTH

    @property
    def has_head(self) -> bool:
        """Whether the model has a language-modelling head, and so predicts the next token."""
        return bool(self.model.can_generate())

    def owns(self, tensor: Tensor) -> bool:
        """Whether a tensor is one of the model's parameters or buffers."""
        return any(own is tensor for slots in self._slots for own in slots.values())

    def parameters_of(self, layer: int | None) -> dict[str, Sequence[Matrix]]:
        """The weight matrices of a layer, by parameter name. With None, those outside all layers."""
        return {name: self.matrices[name] for name in self._names_in(layer) if name in self.matrices}

    def matrices_of(self, layer: int | None) -> list[Matrix]:
        return [matrix for matrices in self.parameters_of(layer).values() for matrix in matrices]

    def loaded_bytes(self, layer: int | None) -> dict[Matrix, int]:
        """The size of each of a layer's matrices, in the widest type that its parameter is stored in."""
        sizes: dict[Matrix, int] = {}
        for name, matrices in self.parameters_of(layer).items():
            itemsize = max(
                self._tensors[stored].dtype.itemsize for stored in self._routes[self._origins[name]].patterns
            )
            sizes |= {matrix: itemsize * math.prod(matrix.shape) for matrix in matrices}
        return sizes

    def expert_count(self, matrix: Matrix) -> int:
        """The number of experts in the MoE layer that a weight matrix belongs to, or 0 if it is not an expert's."""
        return self._expert_counts.get(matrix, 0)

    def small_bytes(self, layer: int | None) -> int:
        """The bytes of a layer's small parameters, such as norms, which are loaded whole."""
        return sum(self._empty[name].nbytes for name in self._names_in(layer) if name not in self.matrices)

    @contextmanager
    def prepared(self, device: torch.device) -> Iterator[None]:
        """A context in which the weightless model can run on `device`, loading each large matrix when it is used."""
        self.device = device
        private.compute_buffers(self.model, device)
        try:
            for name, matrices in self.matrices.items():
                self._set(name, Deferred.of(matrices, self._empty[name].shape, device, lambda: self.weights))
            self._load_small(None)
            yield
        finally:
            vars(self).pop("weights", None)
            for name in self._origins:
                self._set(name, self._empty[name])

    @contextmanager
    def holding(self, layer: int) -> Iterator[None]:
        """Loads a layer's small parameters for the length of the block."""
        names = self._load_small(layer)
        try:
            yield
        finally:
            for name in names:
                self._set(name, self._empty[name])

    @contextmanager
    def running(self, *, with_gradients: bool = False) -> Iterator[None]:
        """Runs the model's own code, and turns its exceptions into refusals."""
        try:
            with torch.set_grad_enabled(with_gradients):
                yield
        except (LazyCkptError, MemoryError, OSError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # A model's own code may raise anything.
            first_line = str(error).partition("\n")[0]
            cause = f"{type(error).__name__}: {first_line}"
            raise RefusedError(f"{type(self.model).__name__} did not run one layer at a time ({cause}).") from error

    def _names_in(self, layer: int | None) -> list[str]:
        if layer is None:
            return [name for name in self._origins if not name.startswith(f"{self._stack_name}.")]
        return [name for name in self._origins if name.startswith(f"{self._stack_name}.{layer}.")]

    def _load_small(self, layer: int | None) -> list[str]:
        names = [name for name in self._names_in(layer) if name not in self.matrices]
        for name in names:
            empty = self._empty[name]
            value = self._sources.tensor(self._origins[name]).to(self.device, empty.dtype)
            if value.shape != empty.shape:
                raise RefusedError(f"{name} is {list(value.shape)}, but the config makes it {list(empty.shape)}.")
            self._set(name, value)
        return names

    def _set(self, name: str, value: Tensor) -> None:
        module_name, _, leaf = name.rpartition(".")
        module = self.model.get_submodule(module_name)
        slots = module._parameters if leaf in module._parameters else module._buffers
        slots[leaf] = value

    def _as_matrices(self, name: str) -> Sequence[Matrix] | None:
        empty = self._empty[name]
        if not empty.is_floating_point() or not empty.numel():
            return None
        if empty.ndim == 2 and name.endswith(".weight"):
            return [self._sources.matrix(name, tuple(empty.shape))]
        if empty.ndim == 3 and "expert" in name:
            return self._sources.stack(name, tuple(empty.shape))
        return None

    def _refuse_missing_or_misshapen(self, component: Component, routes: dict[str, private.Route]) -> None:
        """Refuses a checkpoint that lacks a tensor of the language model, or has one of another shape."""
        head = self.model.get_output_embeddings()
        needed = {id(tensor) for module in (self.trunk, head) if module for tensor in module.parameters()}
        missing = [name for name, empty in self._empty.items() if id(empty) in needed and name not in self._origins]
        if missing:
            raise RefusedError(f"The checkpoint has no tensor for {some(missing)}. `check` tells what else is amiss.")
        for parameter, route in routes.items():
            stored = next(iter(route.patterns))
            found = list(component.tensors[stored].shape)
            expected = list(self._empty[route.parameter].shape)
            if route.converter is None and found != expected:
                raise RefusedError(f"{stored} is {found}, but the config makes {parameter} {expected}.")


def _build(component: Component) -> Any:
    class_name = component.modules.model_class
    model_class = getattr(private.transformers, class_name, None) if class_name else None
    if not isinstance(model_class, type) or not issubclass(model_class, private.transformers.PreTrainedModel):
        described = f"has no model class {class_name}" if class_name else "finds no model that it knows in the config"
        raise RefusedError(f"transformers {described}, and lazyckpt runs no code from a checkpoint.")
    settings = vetted(with_quantization_config(component.config or {}, {}))
    with offline_and_quiet():
        try:
            config = model_class.config_class.from_dict(settings)  # type: ignore[attr-defined]
            model = private.without_weights(model_class, config)
        except LazyCkptError:
            raise
        except Exception as error:  # A config's own checks may raise anything.
            raise RefusedError(f"transformers cannot build {class_name} from this config ({error}).") from error
    if config.is_encoder_decoder or model.main_input_name != "input_ids":
        raise RefusedError(f"{class_name} needs more than text to run. Only language models that read one text can.")
    return model


def _layer_stack(model: Any) -> tuple[str, nn.ModuleList]:
    """Finds the model's decoder layers: the name and `ModuleList` that hold most of the language model's weights."""
    within = set(model.get_decoder().modules())
    lists = [entry for entry in model.named_modules() if isinstance(entry[1], nn.ModuleList)]
    lists = [entry for entry in lists if entry[1] in within] or lists
    if not lists:
        raise RefusedError(f"{type(model).__name__} has no list of layers to run one at a time.")
    name, layers = max(lists, key=lambda entry: sum(math.prod(tensor.shape) for tensor in entry[1].parameters()))
    return name, layers


def _origins(empty: dict[str, Tensor], routes: dict[str, private.Route]) -> dict[str, str]:
    """Maps each loadable parameter to the parameter whose stored tensors fill it: itself, or its tied twin."""
    stored = {id(tensor): name for name, tensor in empty.items() if name in routes}
    return {
        name: name if name in routes else stored[id(tensor)] for name, tensor in empty.items() if id(tensor) in stored
    }
