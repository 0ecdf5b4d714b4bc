"""Checks a parsed mergekit recipe, key by key. The keys mean what they do in https://github.com/arcee-ai/mergekit."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from lazyckpt.architectures.sizes import LARGEST_SIZE
from lazyckpt.errors import RefusedError
from lazyckpt.graph.dtypes import DENSE_FLOATS, DType, find_dtype
from lazyckpt.steps.edit.layers import MOST_LAYERS
from lazyckpt.steps.merge.options import METHODS, MODEL_STOCK, SLERP
from lazyckpt.steps.merge.recipes.entries import RecipeEntry
from lazyckpt.steps.merge.recipes.parameters import PASSTHROUGH, Parameters, parse_parameters
from lazyckpt.steps.merge.recipes.templates import parse_template
from lazyckpt.steps.peer_texts import BASE

MOST_MODELS = 256
UNION = "union"
_LARGEST_PADDING = 1 << 16
_KEYS = (
    *("merge_method", "models", "slices", "base_model", "parameters", "dtype", "out_dtype"),
    *("tokenizer_source", "tokenizer", "chat_template"),
)


class ModelName(NamedTuple):
    """Where a recipe's model is, and the LoRA adapter to merge into it. Either may end in `@revision`."""

    path: str
    adapter: str | None


class Source(NamedTuple):
    """One input of a slice: the model's label, its layers, and its own parameters. `models` takes all layers (None)."""

    model: str
    layers: range | None
    parameters: Parameters


class RecipeSlice(NamedTuple):
    """A run of the result's layers, and the models that are merged to make it."""

    place: str
    sources: tuple[Source, ...]
    base: str | None
    parameters: Parameters


class TokenSource(NamedTuple):
    """Where the rows of one token come from: a model's label or None for zeros, and its token's text or id there."""

    model: str | None
    token: str | int
    force: bool
    """Whether they also replace the rows of the models that have the token."""


class Tokenizer(NamedTuple):
    """The vocabulary that a recipe asks for. `source` is a model's label, or `UNION`."""

    source: str
    tokens: Mapping[str, TokenSource]
    pad_to_multiple_of: int


@dataclass(frozen=True)
class Recipe:
    """A checked mergekit recipe. It calls each model by a label without its path: the place of its first mention."""

    names: Mapping[str, ModelName]
    """By label. The first model gives the result its config."""
    method: str
    slices: tuple[RecipeSlice, ...]
    base: str | None
    parameters: Parameters
    dtype: DType | None
    out_dtype: DType | None
    tokenizer: Tokenizer | None
    chat_template: str | None

    @property
    def merged_models(self) -> list[str]:
        """The labels of the first model and of all that a slice reads. Any other only lends its tokenizer."""
        sources = (source.model for each in self.slices for source in each.sources)
        return list(dict.fromkeys([next(iter(self.names)), *sources]))

    @property
    def filters(self) -> Iterator[str]:
        scopes = [self.parameters, *(each.parameters for each in self.slices)]
        scopes += [source.parameters for each in self.slices for source in each.sources]
        return (rule.filter for scope in scopes for rules in scope.values() for rule in rules if rule.filter)

    @property
    def recorded(self) -> dict[str, Any]:
        """The slices, parameters and types as JSON data for the output's metadata."""
        slices = [
            _stated(
                sources=[
                    _stated(
                        model=model,
                        layer_range=None if layers is None else [layers.start, layers.stop],
                        parameters=_recorded(parameters),
                    )
                    for model, layers, parameters in each.sources
                ],
                base_model=each.base,
                parameters=_recorded(each.parameters),
            )
            for each in self.slices
        ]
        return _stated(
            first=next(iter(self.names)),
            slices=slices,
            parameters=_recorded(self.parameters),
            dtype=self.dtype and self.dtype.name,
            out_dtype=self.out_dtype and self.out_dtype.name,
        )


def _stated(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value}


def _recorded(parameters: Parameters) -> dict[str, Any]:
    return {
        name: [_stated(filter=rule.filter, value=list(rule.values)) for rule in rules]
        for name, rules in parameters.items()
    }


def parse_recipe(document: Mapping[str, Any]) -> Recipe:
    """Checks the content of a recipe's YAML file, without opening any model. Refuses a key that is not followed."""
    return _Parser(RecipeEntry(document)).recipe()


class _Parser:
    """Reads a recipe's sections, and labels each model at its first mention."""

    def __init__(self, document: RecipeEntry) -> None:
        document.mapping(_KEYS)
        self._document = document
        self._labels: dict[ModelName, str] = {}
        self._method = document["merge_method"].text()
        if self._method not in (*METHODS, PASSTHROUGH):
            raise document["merge_method"].refusal(
                f"lazyckpt has no method {self._method!r:.100}. It has {', '.join(METHODS)} and {PASSTHROUGH}."
            )
        self._base = self._model(document["base_model"], BASE) if document["base_model"].is_given else None

    def recipe(self) -> Recipe:
        document = self._document
        if bool(document["models"].value) == bool(document["slices"].value):
            raise RefusedError("expected either models or slices, and not both.")
        if document["models"].value:
            slices = [self._all_layers(document["models"])]
        else:
            slices = [self._slice(entry) for entry in document["slices"].items()]
            if not 0 < sum(len(each.sources[0].layers or ()) for each in slices) <= MOST_LAYERS:
                raise document["slices"].refusal(f"expected from 1 to {MOST_LAYERS} layers in all.")
        for each in slices:
            self._check_inputs(each)
        tokenizer = self._tokenizer({source.model for each in slices for source in each.sources})
        return Recipe(
            {label: name for name, label in self._labels.items()},
            self._method,
            tuple(slices),
            self._base,
            parse_parameters(document["parameters"], self._method),
            _dtype(document["dtype"]),
            _dtype(document["out_dtype"]),
            tokenizer,
            parse_template(document["chat_template"]),
        )

    def _model(self, entry: RecipeEntry, label: str) -> str:
        """Returns the label of the model that `entry` names, which is `label` unless it was named before."""
        if isinstance(entry.value, dict):
            entry.mapping(("model", "lora"))
            name = ModelName(_path(entry["model"]), _path(entry["lora"]) if entry["lora"].is_given else None)
        else:
            path, *adapters = entry.text().split("+")
            if len(adapters) > 1 or not all((path, *adapters)):
                raise entry.refusal("expected MODEL or MODEL+ADAPTER. Write a path with a plus sign as {model: PATH}.")
            name = ModelName(path, next(iter(adapters), None))
        label = self._labels.setdefault(name, label)
        if len(self._labels) > MOST_MODELS:
            raise entry.refusal(f"a recipe may name up to {MOST_MODELS} models.")
        return label

    def _source(self, entry: RecipeEntry, layers: range | None) -> Source:
        parameters = parse_parameters(entry["parameters"], self._method, of_model=True)
        return Source(self._model(entry["model"], entry.place), layers, parameters)

    def _all_layers(self, models: RecipeEntry) -> RecipeSlice:
        sources = []
        for entry in models.items():
            entry.mapping(("model", "parameters"))
            sources.append(self._source(entry, None))
        if self._base and all(source.model != self._base for source in sources):
            sources.append(Source(self._base, None, {}))
        return RecipeSlice(models.place, tuple(sources), self._base, {})

    def _slice(self, entry: RecipeEntry) -> RecipeSlice:
        entry.mapping(("sources", "base_model", "parameters"))
        sources = []
        for source in entry["sources"].items():
            source.mapping(("model", "layer_range", "parameters"))
            sources.append(self._source(source, _layer_range(source["layer_range"])))
        if len({len(source.layers or ()) for source in sources}) > 1:
            raise entry.refusal("its sources must have equally many layers in their layer_range.")
        own_base = entry["base_model"]
        base = self._model(own_base, own_base.place) if own_base.is_given else self._base
        return RecipeSlice(entry.place, tuple(sources), base, parse_parameters(entry["parameters"], self._method))

    def _check_inputs(self, each: RecipeSlice) -> None:
        """Refuses a slice whose models are too few or too many for the method, or lack its base."""
        models = [source.model for source in each.sources]
        method = METHODS.get(self._method)
        if len(set(models)) < len(models):
            problem = "it names one model twice"
        elif method is None and len(models) > 1:
            problem = f"passthrough takes one model, and it has {len(models)}. Give each a slice of its own"
        elif method and (method.has_base or method is SLERP) and each.base not in models:
            problem = f"{self._method} needs a base_model{', which is one of its sources' if each.base else ''}"
        elif method is SLERP and len(models) != 2:
            problem = f"slerp takes the base_model and one other, and it has {len(models)} models"
        elif method is MODEL_STOCK and len(models) < 3:
            problem = "model_stock takes at least two models beside the base_model"
        else:
            return
        raise RefusedError(f"{each.place}: {problem}.")

    def _tokenizer(self, merged: set[str]) -> Tokenizer | None:
        short, section = self._document["tokenizer_source"], self._document["tokenizer"]
        if short.is_given and section.is_given:
            raise short.refusal("give this or tokenizer, and not both.")
        if not section.is_given:
            return Tokenizer(self._tokenizer_source(short), {}, 1) if short.is_given else None
        section.mapping(("source", "tokens", "pad_to_multiple_of"))
        listed = section["tokens"].mapping() if section["tokens"].is_given else {}
        tokens = {token: self._token_source(token, entry, merged) for token, entry in listed.items()}
        padding = section["pad_to_multiple_of"]
        multiple = padding.whole_number(_LARGEST_PADDING) if padding.is_given else 1
        return Tokenizer(self._tokenizer_source(section["source"]), tokens, max(multiple, 1))

    def _tokenizer_source(self, entry: RecipeEntry) -> str:
        if entry.value in (None, UNION):
            return UNION
        return next(iter(self._labels.values())) if entry.value == "base" else self._model(entry, entry.place)

    def _token_source(self, token: str, entry: RecipeEntry, merged: set[str]) -> TokenSource:
        RecipeEntry(token, entry.place).text()
        entry.mapping(("source", "force"))
        source = entry["source"]
        force = entry["force"].is_given and entry["force"].switch()
        kind = source["kind"].value if isinstance(source.value, dict) else None
        theirs: str | int = token
        if kind == "zero":
            source.mapping(("kind",))
            return TokenSource(None, token, force)
        if kind == "model_token":
            source.mapping(("kind", "model", "token", "token_id"))
            if source["token"].is_given == source["token_id"].is_given:
                raise source.refusal("expected either token or token_id.")
            by_text = source["token"].is_given
            theirs = source["token"].text() if by_text else source["token_id"].whole_number(LARGEST_SIZE)
            source = source["model"]
        elif kind is not None:
            raise source["kind"].unexpected("zero or model_token")
        model = self._model(source, source.place)
        if model not in merged:
            raise source.refusal("expected one of the models that are merged.")
        return TokenSource(model, theirs, force)


def _path(entry: RecipeEntry) -> str:
    if not isinstance(entry.value, dict):
        return entry.text()
    entry.mapping(("path", "revision"))
    return "@".join(part.text() for part in (entry["path"], entry["revision"])[: 1 + entry["revision"].is_given])


def _layer_range(entry: RecipeEntry) -> range:
    ends = [end.whole_number(MOST_LAYERS) for end in entry.items()]
    if len(ends) != 2 or ends[0] > ends[1]:
        raise entry.unexpected("[first, end], where end is the number after the last layer's")
    return range(*ends)


def _dtype(entry: RecipeEntry) -> DType | None:
    if not entry.is_given:
        return None
    dtype = find_dtype(entry.text())
    if dtype not in DENSE_FLOATS:
        raise entry.unexpected("bfloat16, float16, float32 or float64")
    return dtype
