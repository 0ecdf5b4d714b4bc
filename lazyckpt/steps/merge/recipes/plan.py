"""Merges the models of a mergekit recipe, tensor by tensor, with the parameters that each tensor's slice gives it."""

from collections.abc import Mapping, Sequence
from functools import partial

from lazyckpt.architectures.names import LEGACY_BUFFER
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.cast import cast
from lazyckpt.graph.collector import collector_paused
from lazyckpt.graph.dtypes import FLOAT32, KERNEL_FLOATS, DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.rounding import Dither, Updated, rounded, updated
from lazyckpt.graph.views import concatenate, cut, member, stacked
from lazyckpt.model import Model, key_of
from lazyckpt.steps.adapters import is_adapter
from lazyckpt.steps.edit.edits import keep
from lazyckpt.steps.merge.models import MergedModel
from lazyckpt.steps.merge.nodes import weighted_sum
from lazyckpt.steps.merge.options import (
    DEFAULT_EPSILON,
    LINEAR,
    METHODS,
    SLERP,
    TensorOptions,
    checked_seed,
    refuse_zero_sum,
)
from lazyckpt.steps.merge.recipes.parameters import look_up
from lazyckpt.steps.merge.recipes.places import (
    Places,
    TensorPlace,
    fused_experts,
    outer_slice,
    tied_name,
    with_result_layers,
)
from lazyckpt.steps.merge.recipes.schema import Recipe, Source
from lazyckpt.steps.merge.recipes.templates import chosen_template, with_templates
from lazyckpt.steps.merge.recipes.tokens import with_one_vocabulary
from lazyckpt.steps.merge.tensors import common_dtype, merged_tensor
from lazyckpt.steps.peer_texts import MergeWording
from lazyckpt.steps.peers import MergePeers
from lazyckpt.steps.rounding import is_stochastic
from lazyckpt.storage.identity import digest_of

_CHOOSE_VOCABULARY = "To match the rows by their tokens, add tokenizer_source to the recipe: base, union or a model."
_CHOOSE_TEMPLATE = "Say which it has with chat_template in the recipe, or name its model as the tokenizer_source."


@collector_paused()
def merge_by_recipe(recipe: Recipe, opened: Mapping[str, Model], *, seed: int, rounding: str) -> Model:
    """Builds the model that a recipe describes. `opened` has each model that it names, by label."""
    stochastic = is_stochastic(rounding)
    if adapters := some(label for label in recipe.merged_models if is_adapter(opened[label].root)):
        raise RefusedError(f"{adapters}: expected a model, found a LoRA adapter. Write it as MODEL+ADAPTER.")
    models = {label: opened[label] for label in recipe.merged_models}
    template = chosen_template(recipe.chat_template, models.values())
    if recipe.tokenizer:
        models = with_one_vocabulary(recipe, opened, partial(outer_slice, recipe, opened))
    models = _without_unshared_buffers(models)
    if template:
        models = {label: with_templates(model, {"default": template}) for label, model in models.items()}
    models = {label: with_result_layers(recipe, label, model) for label, model in models.items()}

    merger = _Merger(recipe, models, checked_seed(seed), stochastic=stochastic)
    options = recipe.recorded
    if template:
        options["chat_template"] = digest_of([template])
    return merger.merged(options)


def _without_unshared_buffers(models: Mapping[str, Model]) -> dict[str, Model]:
    """Drops the buffers that old versions of transformers saved, such as `inv_freq`, unless every model has them."""
    endings = {
        label: {found[0] for found in map(LEGACY_BUFFER.search, model.root.weights) if found}
        for label, model in models.items()
    }
    shared = set.intersection(*endings.values())
    patterns = {label: [f"*{ending}" for ending in sorted(own - shared)] for label, own in endings.items()}
    return {
        label: keep(model, patterns[label], matching=False) if patterns[label] else model
        for label, model in models.items()
    }


class _Merger:
    """Merges models that have the result's layers and vocabulary already. The first gives the result its config."""

    def __init__(self, recipe: Recipe, models: Mapping[str, Model], seed: int, *, stochastic: bool) -> None:
        self._recipe = recipe
        self._models = models
        self._seed = seed
        self._method = METHODS.get(recipe.method)  # None for passthrough.
        self._numbers = {label: number for number, label in enumerate(models)}
        (label, first), *rest = models.items()
        wording = MergeWording(label, _CHOOSE_VOCABULARY, _CHOOSE_VOCABULARY, _CHOOSE_TEMPLATE)
        self._peers = MergePeers(first, dict(rest), wording)
        self._result = MergedModel(first, dict(rest), self._peers, stochastic=stochastic)
        self._components = self._peers.dense.components
        self._places = {folder: Places(recipe, models, part) for folder, part in self._components.items()}
        self._fused = {folder: fused_experts(part) for folder, part in self._components.items()}
        self._has_quantized = any(part.quantized for model in models.values() for part in model.components.values())
        self._unmatched = dict.fromkeys(recipe.filters)

    def merged(self, options: Mapping[str, object]) -> Model:
        in_stacks = set()
        for folder, stacks in self._fused.items():
            for stack, experts in stacks.items():
                self._merge_experts(folder, stack, experts)
                in_stacks |= {(folder, name) for names in experts for name in names}
        for folder, name, _ in self._result.float_weights(self._inputs):
            if (folder, name) not in in_stacks:
                self._result.put(folder, name, self._tensor(folder, name, self._inputs(folder, name)))
        if self._method and self._method.is_random:
            options = {**options, "seed": self._seed}
        warnings = [f"The recipe's filter {part!r} matches no tensor's name." for part in self._unmatched]
        model = self._result.finished(self._recipe.method, options, warnings)
        return model.with_components(
            {
                folder: part.with_declared_dtype(dtype)
                for folder, part in model.components.items()
                if (dtype := part.main_dtype()) and self._changes_dtype(folder, dtype)
            }
        )

    def _changes_dtype(self, folder: str, dtype: DType) -> bool:
        return bool(self._recipe.out_dtype or self._recipe.dtype) or dtype is not self._components[folder].main_dtype()

    def _sources(self, place: TensorPlace) -> list[Source]:
        """A slice's sources in the order that its method takes them: the base first for SLERP, and otherwise last."""
        sources = list(place.slice.sources)
        if self._method and (self._method.has_base or self._method is SLERP):
            sources.sort(key=lambda source: (source.model == place.slice.base) != (self._method is SLERP))
        return sources

    def _inputs(self, folder: str, name: str) -> list[Node]:
        tensors = self._peers.tensors(folder, name)
        return [tensors[self._numbers[source.model]] for source in self._sources(self._places[folder].of(name))]

    def _merge_experts(self, folder: str, stack: str, experts: Sequence[Sequence[str]]) -> None:
        """Merges a layer's single experts as one fused tensor, which has one angle or threshold, and splits it."""
        inputs = {name: self._inputs(folder, name) for names in experts for name in names}
        first = experts[0][0]
        if self._method in (None, LINEAR):  # These go element by element.
            for name, tensors in inputs.items():
                self._result.put(folder, name, self._tensor(folder, name, tensors, stack))
            return
        fused = []
        for number in range(len(inputs[first])):
            dtype = common_dtype([tensors[number] for tensors in inputs.values()])
            matrices = ([cast(inputs[name][number], dtype, name) for name in names] for names in experts)
            fused.append(stacked(concatenate(of_expert, 0) for of_expert in matrices))
        merged = self._tensor(folder, first, fused, stack)
        height = inputs[first][0].shape[0]
        for expert, names in enumerate(experts):
            for half, name in enumerate(names):
                rows = range(half * height, (half + 1) * height)
                node = cut(member(merged, expert), 0, rows)
                if isinstance(merged, Updated):
                    node = updated(node, cut(member(merged.before, expert), 0, rows))
                self._result.put(folder, name, node)

    def _tensor(self, folder: str, name: str, tensors: Sequence[Node], stack: str | None = None) -> Node:
        """Merges the weight `name`. For an expert's matrix, `stack` is the name of the fused tensor."""
        recipe, component = self._recipe, self._components[folder]
        key = key_of(folder, name)
        place = self._places[folder].of(name)
        dither = self._result.dither(folder, name)
        if name in component.ties.embeddings:
            name = tied_name(recipe, self._models, name)
        # Filters see the names of a model with fused experts as transformers has them.
        seen = stack or (component.modules.loaded(name).names[0] if self._fused[folder] else name)
        usual = component.dense[name].dtype if self._has_quantized else common_dtype(tensors)
        dtype = component.dtype_after_cast(name, usual, recipe.out_dtype or recipe.dtype or usual)
        input_dtype = recipe.dtype and component.dtype_after_cast(name, usual, recipe.dtype)
        if input_dtype and input_dtype.itemsize < FLOAT32.itemsize:
            tensors = [cast(node, input_dtype, key) for node in tensors]
        names = [seen, *(place.name_in(source, seen) for source in place.slice.sources)]
        self._unmatched = {part: None for part in self._unmatched if not any(part in each for each in names)}
        if self._method is None:
            scale = self._parameter("scale", place, seen, place.slice.sources[0], 1)
            return _scaled(key, tensors[0], scale, dtype, dither)
        return merged_tensor(self._method, self._options(place, seen), key, tensors, dtype, dither)

    def _parameter(
        self, parameter: str, place: TensorPlace, name: str, source: Source | None, default: float | None
    ) -> float:
        """Looks a parameter up in a source's own section, then in its slice's, and then in the recipe's."""
        scopes = [place.slice.parameters, self._recipe.parameters]
        if source:
            scopes, name = [source.parameters, *scopes], place.name_in(source, name)
        value = look_up(parameter, scopes, name, place.depth)
        if value is not None:
            return value
        if default is not None:
            return default
        raise RefusedError(
            f"{place.slice.place}: {self._recipe.method} needs the parameter {parameter}, which is not set for {name}"
            f"{f' of {source.model}' if source else ''}. Give it a value, and one without a filter after any filters."
        )

    def _options(self, place: TensorPlace, name: str) -> TensorOptions:
        method = self._method
        assert method
        sources = self._sources(place)[: -1 if method.has_base else None]

        def of_each(parameter: str, default: float | None) -> list[float]:
            return [self._parameter(parameter, place, name, source, default) for source in sources]

        def shared(parameter: str, default: float | None) -> float:
            return self._parameter(parameter, place, name, None, default)

        options = TensorOptions(
            weights=of_each("weight", None if "weights" in method.options else 1),
            density=of_each("density", 1),
            epsilon=of_each("epsilon", DEFAULT_EPSILON),
            t=shared("t", None if method is SLERP else 0),
            lambda_=shared("lambda", 1),
            normalize=bool(shared("normalize", method.normalizes)),
            rescale=bool(shared("rescale", method.is_random)),
            filter_wise=bool(shared("filter_wise", 0)),
            seed=self._seed,
        )
        if method is LINEAR and options.normalize:
            refuse_zero_sum(options.weights, f"{place.slice.place}: the weights of {name}")
        return options


def _scaled(key: str, node: Node, scale: float, dtype: DType, dither: Dither) -> Node:
    """A tensor that passthrough takes over, times its `scale`. At a scale of 1 and the same dtype, it is a copy."""
    if scale != 1:
        node = weighted_sum(key, [node if node.dtype in KERNEL_FLOATS else cast(node, FLOAT32, key)], [scale])
    return rounded(node, dtype, key, dither)
