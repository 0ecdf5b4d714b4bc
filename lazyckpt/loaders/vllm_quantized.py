"""Compares each quantized or dense weight with what vLLM expects of its layer, given the quantization config."""

from collections.abc import Iterable, Iterator, Sequence

from lazyckpt.architectures import Role
from lazyckpt.architectures.experts import experts_module
from lazyckpt.architectures.names import joined_sets, module_of
from lazyckpt.architectures.served import LayerKind
from lazyckpt.architectures.sizes import read_sizes
from lazyckpt.errors import some
from lazyckpt.formats.codecs.fp8 import Fp8
from lazyckpt.formats.codecs.nvfp4 import Nvfp4
from lazyckpt.formats.conventions import deepseek, openai
from lazyckpt.formats.conventions.compressed_tensors.groups import METHOD, Groups
from lazyckpt.formats.conventions.vllm_layers import FOLLOWED_METHODS, Layer, VllmConfigReader, layers_of
from lazyckpt.formats.descriptors import read_descriptors
from lazyckpt.graph.stored import Stored
from lazyckpt.loaders.loader import Outcome, Problem
from lazyckpt.model import Component, Config, Format, Quantized, Weight

# In these causes, `{}` stands for the modules that have the fault.
_UNLIKE = "vLLM joins {} into one matrix, but they are not quantized alike. Include or exclude them together."
_UNLIKE_EXPERTS = (
    "vLLM holds all experts of a layer in one format, but those of {} differ. Include or exclude them together."
)
_LISTED_UNLIKE = "The config does not say the same of all parts of {}, which vLLM joins, so vLLM fails."
_NEVER_QUANTIZED = "vLLM does not quantize {} in this model, and cannot read it so. For vLLM, exclude it."
_MISHANDLED = "In this model vLLM cannot read {} in this format. For vLLM, exclude it."
_EXPECTS_DENSE = "{} is quantized, but vLLM reads the config as leaving it dense. For vLLM, exclude it."
_EXPECTS_QUANTIZED = (
    "{} is dense, but vLLM does not find it in the config's skip list, and so expects scales that are not there."
)
_OTHER_GROUP = "vLLM finds {} in another group of the config than the one that describes it."
_NO_INPUT_SCALE = "The config promises a scale for the inputs of {}, and vLLM leaves that unfilled, as none is stored."
_PARTIAL_BLOCK = "A block of FP8 would span two of the matrices that vLLM joins in {}. Use fp8, or a smaller block."
_UNSHARED_SCALE = (
    "vLLM joins {} and keeps one global scale for them, but theirs differ, so it gets wrong weights without an error. "
    "Quantize the dense model again."
)
_DENSE_AMONG_PACKED = "vLLM takes all experts of this model to be packed, but {} is dense. For vLLM, quantize all."
_NO_BLOCKS = "In this model vLLM takes the block scales of {} for scales of whole tensors, and fails. Use fp8."
_UNTRIED = "It is not known how vLLM reads the format of {}."


def problems(component: Component) -> Iterator[Problem]:
    """Finds vLLM's problems with a quantized component: one for each kind of fault, naming its first layer."""
    known, unknown = layers_of(component, component.weights.values())
    judge = _Judge(component)
    found: dict[Problem, list[Sequence[str]]] = {}
    for fault, names in (*judge.faults(known), *judge.guessed_faults(unknown)):
        found.setdefault(fault, []).append(names)
    for fault, (names, *others) in found.items():
        modules = some(map(module_of, names), 6)
        if others:
            modules += f" (and {len(others)} more like it)"
        yield Problem(fault.outcome, fault.cause.format(modules))
    unknown = [weight for weight in unknown if component.role(weight) not in (Role.DRAFT, Role.HEAD)]
    if unknown and known:
        yield unknown_modules(module_of(weight.name) for weight in unknown)


def unknown_modules(modules: Iterable[str]) -> Problem:
    """Builds the `Problem` which says that it is not known how vLLM loads these modules."""
    return Problem(Outcome.UNKNOWN, f"It is not known what vLLM does with {some(modules)}.")


def is_decoded(kind: LayerKind, format: Format) -> bool:
    """Whether vLLM dequantizes a block-FP8 weight on loading, for a layer that it always runs unquantized."""
    return kind.stray == "decoded" and deepseek.INVERSE_SCALE in format.names


def is_mishandled(component: Component, name: str, format: Format) -> bool:
    """Whether vLLM's model-specific loading code breaks this weight in this quantized format."""
    formats = component.architecture.handled_by_vllm.get(module_of(name).rpartition(".")[2])
    if formats is None:
        return False
    return format.name not in formats or partial_block(_head_size(component), format) is not None


def _head_size(component: Component) -> int:
    sizes = read_sizes(component.config or {})
    size: int = sizes.get("head_dim", sizes.get("hidden_size", 0) // sizes.get("num_attention_heads", 1))
    return size


def partial_block(rows: int, format: Format) -> str | None:
    """The reason why vLLM cannot fuse a matrix whose rows are no multiple of the FP8 block height, or None."""
    codec = format.codec
    if isinstance(codec, Fp8) and codec.block and deepseek.INVERSE_SCALE in format.names and rows % codec.block[0]:
        return f"vLLM joins matrices here, and {rows} rows are ragged in blocks of {codec.block[0]}"
    return None


def split_block(component: Component, kind: LayerKind, rows: int, format: Format, *, is_last: bool) -> str | None:
    """Why an FP8 block would span two of the matrices in a fused layer, such as q, k and v. None if none would."""
    if not kind.splits_source:
        return None if is_last else partial_block(rows, format)
    sizes = read_sizes(component.config or {})
    heads = sizes.get("num_attention_heads", 1)
    queries = heads * _head_size(component)
    keys = sizes.get("num_key_value_heads", heads) * _head_size(component)
    if rows == queries + 2 * keys:
        return partial_block(queries, format) or partial_block(keys, format)
    return partial_block(rows // 2 if "gate_up" in kind.name else rows, format)


class _Judge:
    def __init__(self, component: Component) -> None:
        self._component = component
        self._entry = component.quantization_config
        self._method = self._entry.get("quant_method")
        self._groups = Groups(self._entry)
        self._scales_compared: set[str] = set()

    def faults(self, layers: Sequence[Layer]) -> Iterator[tuple[Problem, Sequence[str]]]:
        if self._method in FOLLOWED_METHODS:
            reading = VllmConfigReader(self._component.served, self._entry)
            for layer in layers:
                if fault := self._fault(layer, reading.groups_of(layer)):
                    yield fault, _names_of(layer)
        elif self._method == openai.OpenAi.method and self._component.architecture.packs_whole_stacks:
            for layer in layers:
                if layer.is_experts and not _quantized(layer.weights):
                    yield Problem(Outcome.FAILS, _DENSE_AMONG_PACKED), _names_of(layer)
        elif layers:
            yield Problem(Outcome.UNKNOWN, _UNTRIED), ["this checkpoint"]

    def guessed_faults(self, weights: Sequence[Weight]) -> Iterator[tuple[Problem, Sequence[str]]]:
        """Finds weights that vLLM probably fuses, judging by their names, but that are in different formats."""
        by_name = {}
        experts: dict[str, list[Weight]] = {}
        for weight in weights:
            if holder := experts_module(weight.name):
                experts.setdefault(holder, []).append(weight)
            else:
                by_name[weight.name] = weight
        for holder, members in experts.items():
            if _differ(members):
                yield Problem(Outcome.FAILS, _UNLIKE_EXPERTS), [holder]
        for names in joined_sets(by_name, self._component.served.joined_leaves):
            if _differ([by_name[name] for name in names]):
                yield Problem(Outcome.FAILS, _UNLIKE), names

    def _fault(self, layer: Layer, groups: set[str | None]) -> Problem | None:
        quantized = _quantized(layer.weights)
        if not layer.kind.quantizable:
            if all(is_decoded(layer.kind, weight.format) for weight in quantized):
                return None
            return Problem(_on_stray_tensor(layer), _NEVER_QUANTIZED)
        if layer.kind.only_fp8 and not any(isinstance(weight.format.codec, Fp8) for weight in quantized):
            return Problem(_on_stray_tensor(layer), _NEVER_QUANTIZED) if quantized else None
        unlike = _UNLIKE_EXPERTS if layer.is_experts else _UNLIKE
        cause = unlike if _differ(layer.weights) else None
        if len(groups) > 1:
            return Problem(Outcome.FAILS, cause or _LISTED_UNLIKE)
        (group,) = groups
        if group is None:
            return Problem(_on_stray_tensor(layer), cause or _EXPECTS_DENSE) if quantized else None
        if len(quantized) < len(layer.weights):
            # A dense weight is cast into FP8 codes without complaint, but a packed layer has no place for it.
            outcome = _on_stray_tensor(layer) if self._is_packed(group) else Outcome.WRONG
            if layer.is_experts and self._component.architecture.packs_whole_stacks:
                outcome = Outcome.FAILS  # Its loader for dense stacks seeks parameters that quantized experts lack.
            return Problem(outcome, cause or _EXPECTS_QUANTIZED)
        if cause:
            return Problem(Outcome.FAILS, cause)
        if is_mishandled(self._component, quantized[0].name, quantized[0].format):
            return Problem(Outcome.FAILS, _MISHANDLED)
        if len(quantized[0].shape) != 2:
            return Problem(Outcome.UNKNOWN, _UNTRIED)
        return self._group_fault(quantized[0], group) or self._fault_of_joining(layer, quantized)

    def _settings(self, group: str | None) -> Config:
        return self._groups.settings(group) if group in self._groups.by_name else {}

    def _is_packed(self, group: str) -> bool:
        return "pack" in self._settings(group).get("format", "")

    def _group_fault(self, weight: Quantized, group: str) -> Problem | None:
        if self._method != METHOD:
            scale = deepseek.INVERSE_SCALE if self._entry.get("weight_block_size") else "{weight}_scale"
            if scale not in weight.format.names:
                return Problem(Outcome.UNKNOWN, _UNTRIED)
            stored_scale = weight.stored_names()[-1]
            if scale == deepseek.INVERSE_SCALE and not self._component.served.renamed(stored_scale).endswith("_inv"):
                return Problem(Outcome.FAILS, _NO_BLOCKS)
            is_static = self._entry.get("activation_scheme") == "static"
        else:
            settings = self._settings(group)
            if settings != self._settings(self._groups.covering(module_of(weight.name))):
                return Problem(Outcome.FAILS, _OTHER_GROUP)
            inputs = settings.get("input_activations")
            is_static = isinstance(inputs, dict) and inputs.get("dynamic") in (False, "local")
        if is_static and not any("input" in template for template, _ in weight.companions):
            return Problem(Outcome.WRONG, _NO_INPUT_SCALE)
        return None

    def _fault_of_joining(self, layer: Layer, weights: Sequence[Quantized]) -> Problem | None:
        format = weights[0].format
        if layer.is_experts:
            weights = _first_gate_and_up(weights)
            ragged = [partial_block(weight.shape[0], format) for weight in weights]
        else:
            ragged = [
                split_block(self._component, layer.kind, weight.shape[0], format, is_last=weight is weights[-1])
                for weight in weights
            ]
        if any(ragged):
            return Problem(Outcome.FAILS, _PARTIAL_BLOCK)
        if isinstance(format.codec, Nvfp4) and len(weights) > 1 and self._scales_differ(layer.kind, weights):
            return Problem(Outcome.WRONG, _UNSHARED_SCALE)
        return None

    def _scales_differ(self, kind: LayerKind, weights: Sequence[Quantized]) -> bool:
        """Whether fused NVFP4 weights have different global scales. It reads them, for one layer of each kind."""
        scales = {weight.name: weight.stored[-1] for weight in weights}
        # Scales that lazyckpt has yet to compute, by GPTQ too, are shared by design.
        are_stored = all(isinstance(node, Stored) and node.source.is_available for node in scales.values())
        if kind.name in self._scales_compared or not are_stored:
            return False
        self._scales_compared.add(kind.name)
        return len(set(read_descriptors(scales).values())) > 1


def _first_gate_and_up(experts: Sequence[Quantized]) -> list[Quantized]:
    pairs = joined_sets(weight.name for weight in experts if ".experts.0." in weight.name)
    return [weight for weight in experts if pairs and weight.name in pairs[0]]


def _names_of(layer: Layer) -> list[str]:
    names = [weight.name for weight in layer.weights]
    return [experts_module(names[0]) or names[0]] if layer.is_experts else names


def _quantized(weights: Iterable[Weight]) -> list[Quantized]:
    return [weight for weight in weights if isinstance(weight, Quantized)]


def _differ(weights: Sequence[Weight]) -> bool:
    """Whether the weights are not all in one format. It compares names, as a per-row codec varies with the width."""
    return len({weight.format.name if isinstance(weight, Quantized) else None for weight in weights}) > 1


def _on_stray_tensor(layer: Layer) -> Outcome:
    return Outcome.WRONG if layer.kind.stray == "ignored" else Outcome.FAILS
