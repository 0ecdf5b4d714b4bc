"""The quantizer's pipeline: assign each matrix a format, encode it, and put it back into the model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.conventions import grok
from lazyckpt.formats.scheme import Scheme
from lazyckpt.formats.schemes import make_scheme
from lazyckpt.graph.collector import collector_paused
from lazyckpt.loaders import FOLDER_LOADERS, sole_reader
from lazyckpt.loaders.output import refuse_misfit_for_target
from lazyckpt.loaders.transformers.decoding import with_decoding_settled
from lazyckpt.model import ROOT, Component, Dense, Model, Quantized, Step, Weight
from lazyckpt.model.component import Matrices
from lazyckpt.model.origins import Origins
from lazyckpt.steps.adapters import is_adapter
from lazyckpt.steps.channel_scaling import describe_scaling, refuse_scaled, with_scaled_vectors, without_scaling
from lazyckpt.steps.dequantize import in_transformers_layout, without_mostly_dense
from lazyckpt.steps.quantize.assignment import Assignment, Chosen
from lazyckpt.steps.quantize.by_scheme import assign_scheme
from lazyckpt.steps.quantize.methods import make_method
from lazyckpt.steps.quantize.request import Request


@collector_paused()
def quantize(model: Model, request: Request) -> Model:
    """Quantizes a model's selected weights. For `fake_quantize`, it dequantizes them again."""
    scheme = make_scheme(request.format, request.options)
    arranged = Arranged.of(model, scheme, request)
    return _quantized(arranged, _assign(arranged.model, scheme, arranged.rest))


@dataclass(frozen=True)
class Arranged:
    """A model in the layout that its format's loader reads, ready to be given formats and quantized."""

    source: Model
    """The model before it was arranged."""
    arrange: Callable[[Model], tuple[Model, Origins]]
    model: Model
    origins: Origins
    request: Request

    @classmethod
    def of(cls, model: Model, scheme: Scheme | None, request: Request) -> "Arranged":
        if not request.fake or scheme is None:
            _refuse_adapter(model.root)
        if model.size_limit and not model.root.quantized:
            model = replace(model, size_limit=None)
        is_for_own_loader = not request.fake and scheme is not None and scheme.own_loader is not None
        # A calibration knows the matrices by transformers' names.
        source = model if is_for_own_loader and request.calibration is None else in_transformers_layout(model)
        arrange = _for_own_loader if is_for_own_loader else _as_it_is
        return cls(source, arrange, *arrange(source), request)

    @property
    def rest(self) -> Request:
        """The request, less the weights that arranging has put into the new format already."""
        repacked = [name for name in self.model.root.quantized if name not in self.source.root.quantized]
        return replace(self.request, exclude=[*(self.request.exclude or ()), *repacked]) if repacked else self.request

    def quantized(self, assignment: Assignment) -> Model:
        """Encodes the assignment's matrices by the requested method, and puts them into the model."""
        return _quantized(self, assignment)


def _quantized(arranged: Arranged, assignment: Assignment) -> Model:
    source, model, origins, request = arranged.source, arranged.model, arranged.origins, arranged.request
    method = make_method(source, origins, assignment, request)

    components = {}
    warnings: list[str] = []
    for folder, chosen in assignment.chosen.items():
        _refuse_repeated_experts(model.components[folder], chosen)
        if request.calibration is not None:
            refuse_scaled(model.components[folder], (one.name for one in chosen.matrices), "A calibration misjudges")
        encoded = method.encode(folder, chosen)
        chosen.matrices.clear()  # They take much memory in a model of a million weights.
        if folder == ROOT and (exponents := method.channel_scales()):
            model, _ = arranged.arrange(with_scaled_vectors(source, exponents))
        component = model.components[folder]
        if request.fake:
            components[folder], _ = without_scaling(_with_decoded(component, chosen, encoded))
            continue
        component = replace(component, undone_scaling=None)  # It tells of an earlier rounding.
        components[folder] = with_decoding_settled(model, _with_encoded(component, chosen, encoded))
        if not any(loader.reads(component, ROOT) for loader in FOLDER_LOADERS):
            warnings += assignment.usual_format.convention.warnings(encoded)
    warnings += method.statistics.warnings()

    patterns = {"include": request.include, "exclude": request.exclude}
    recipe = {"format": assignment.name, **assignment.options, **patterns, **method.options}
    if assignment.target is not None:
        recipe["target"] = assignment.target
    scaled, notes = ({}, []) if request.fake else describe_scaling(source.root, model.root)
    notes += assignment.notes
    hazards = list(method.statistics.hazards)
    if not request.fake:
        model = replace(model, target=assignment.target, chose_format=True, mix=assignment.mix or model.mix)
        for loader in assignment.loaders if ROOT in components else ():
            notes += loader.notes(components[ROOT], assignment.usual_format)
        quantized = model.with_components(components)
        refuse_misfit_for_target(quantized, assignment.target)
        if 2 * assignment.nbytes > model.nbytes or _names_loader(quantized, assignment):
            model = without_mostly_dense(model)
        else:
            hazards += assignment.mostly_dense
    step = Step(
        "fake_quantize" if request.fake else "quantize",
        recipe,
        {**scaled, **assignment.actions} if scaled else assignment.actions,
        left_alone=assignment.left_alone,
        notes=tuple(notes),
        share=assignment.nbytes / model.nbytes,
        warnings=(*warnings, *assignment.warnings),
        hazards=tuple(hazards),
        repeatable=method.statistics.is_repeatable,
        conclude=method.conclude,
    )
    return model.after(step, components, reading=method.statistics.reading)


def _as_it_is(model: Model) -> tuple[Model, Origins]:
    return model, Origins(model.root, {})


def _for_own_loader(model: Model) -> tuple[Model, Origins]:
    from lazyckpt.steps.mlx_layout import for_mlx_lm  # Its tables are slow to import.

    return for_mlx_lm(model)


def _assign(model: Model, scheme: Scheme | None, request: Request) -> Assignment:
    if scheme:
        return assign_scheme(model, scheme, request)
    from lazyckpt.steps.quantize.by_llama_cpp_mix import assign_mix  # Its tables are slow to import.

    return assign_mix(model, request)


def _refuse_adapter(component: Component) -> None:
    if is_adapter(component):
        raise RefusedError(
            "This checkpoint is an adapter, and PEFT would read quantized factors as plain numbers. "
            "Merge it into its base with lora_merge (--lora), and quantize that."
        )


def _names_loader(quantized: Model, assignment: Assignment) -> bool:
    """Whether the user said which loader the output is for, by `target` or by a format that only one reads."""
    return bool(assignment.target or sole_reader(quantized.root) or assignment.usual_format is grok.FP8)


def _refuse_repeated_experts(component: Component, chosen: Chosen) -> None:
    if twice := [name for stack in chosen.stacks for name in stack.matrices if name in component.weights]:
        raise RefusedError(f"{some(twice)} is stored both alone and in a stack of experts. Drop the stale one.")


def _as_stored(weight: Quantized) -> Weight:
    """A quantized weight as it is saved: unchanged, or a plain tensor if its format is only a cast, such as f16."""
    dtype = weight.format.codec.cast_dtype
    return weight if dtype is None else Dense(weight.name, weight.decode(dtype))


def _with_encoded(component: Component, chosen: Chosen, encoded: Iterable[Quantized]) -> Component:
    """Puts quantized weights into a model in place of the originals. Fused experts become one weight per expert."""
    weights = {**component.weights, **_single_experts(chosen)}
    for stack in chosen.stacks:
        del weights[stack.name]
    for weight in (*map(_as_stored, encoded), *chosen.repacked):
        if not chosen.keeps_order:
            del weights[weight.name]
        weights[weight.name] = weight
    return component.with_weights(weights.values())


def _with_decoded(component: Component, chosen: Chosen, encoded: Iterable[Quantized]) -> Component:
    """For `fake_quantize`, replaces weights by their quantized and decoded values, and restacks experts."""
    decoded = (Dense(one.name, _as_stored(one).decode(one.dtype)) for one in encoded if one.dtype)
    return Matrices(component, _single_experts(chosen), list(chosen.stacks)).put_back(decoded)


def _single_experts(chosen: Chosen) -> dict[str, Weight]:
    return {name: Dense(name, node) for stack in chosen.stacks for name, node in stack.matrices.items()}
