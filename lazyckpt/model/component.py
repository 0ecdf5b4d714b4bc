"""The weights of one folder, and the config that goes with them."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from lazyckpt.architectures import Architecture, ExpertLayout, Role, Roles, architecture_of
from lazyckpt.architectures.configs import Config, setting
from lazyckpt.architectures.experts import experts_module
from lazyckpt.architectures.modules import Modules
from lazyckpt.architectures.names import is_matrix_stack, module_of
from lazyckpt.architectures.served import Served, served_as
from lazyckpt.architectures.settings import ModelSettings
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.dtypes import BFLOAT16, DENSE_FLOATS, FLOAT16, FLOAT32, DType, find_dtype
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.model import configs, marks
from lazyckpt.model.ties import Ties
from lazyckpt.model.weights import Change, Dense, Quantized, Weight
from lazyckpt.namings import expert_stacks
from lazyckpt.storage import filenames
from lazyckpt.storage.source import ByteSource

if TYPE_CHECKING:
    from lazyckpt.model.channel_scaling import ChannelScaling
    from lazyckpt.namings.mlx.naming import MlxNaming


class Holdings(ABC):
    """A model folder's weights in two forms: raw stored tensors, and logical weights that pair codes with scales."""

    is_from_folder = False
    """Whether these are a folder's stored tensors, which fit in a folder whatever their format."""
    has_own_names = False
    """Whether these are the tensors of a file for llama.cpp, for which no transformers model is known."""

    @property
    @abstractmethod
    def weights(self) -> Mapping[str, Weight]: ...

    @property
    @abstractmethod
    def tensors(self) -> Mapping[str, Node]: ...

    @cached_property
    def quantized(self) -> Mapping[str, Quantized]:
        return {name: weight for name, weight in self.weights.items() if isinstance(weight, Quantized)}

    @cached_property
    def dense(self) -> Mapping[str, Dense]:
        if not self.quantized:  # A copy would take memory for each weight.
            return cast(Mapping[str, Dense], self.weights)
        return {name: weight for name, weight in self.weights.items() if isinstance(weight, Dense)}

    def encoded(self) -> Mapping[str, tuple[str, Shape]]:
        """For each tensor of quantized codes, its format's name and the weight's true shape. Empty if not known."""
        try:
            weights = self.quantized.values()
        except RefusedError:
            return {}
        return {next(iter(weight.tensors())): (weight.format.name, weight.shape) for weight in weights}


class _GivenWeights(Holdings):
    def __init__(self, weights: Mapping[str, Weight]) -> None:
        self._weights = weights

    @property
    def weights(self) -> Mapping[str, Weight]:
        return self._weights

    @cached_property
    def tensors(self) -> Mapping[str, Node]:
        tensors: dict[str, Node] = {}
        for weight in self._weights.values():
            for name, node in weight.tensors().items():
                if name in tensors:
                    raise self._clash(name)
                tensors[name] = node
        return tensors

    def _clash(self, name: str) -> RefusedError:
        first, second, *_ = (weight.name for weight in self._weights.values() if name in weight.tensors())
        return RefusedError(
            f"Storing {second} would overwrite {name}, which holds {first}. Rename or drop one of them."
        )


@dataclass(frozen=True, eq=False)
class Component:
    """The weights and config of one model folder, such as a language model or a pipeline's UNet. It is immutable."""

    holdings: Holdings = field(default_factory=lambda: _GivenWeights({}))
    config: Config | None = None
    config_name: str = "config.json"
    stem: str = "model"
    """What the weight files are called, before any shard number."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    """The safetensors headers' own metadata."""
    config_file: ByteSource | None = None
    """The config as it was read, for as long as it is unchanged."""
    weight_files: Mapping[str, ByteSource] = field(default_factory=dict)
    """The safetensors files and index as they were read, for as long as the tensors are unchanged."""
    scaling: "ChannelScaling | None" = None
    """How GPTQ rescaled the channels between neighbouring weights, if it did."""
    undone_scaling: "ChannelScaling | None" = None
    """The scaling under which the weights were rounded, if decoding has undone it. It only informs `verify`."""

    @classmethod
    def of(cls, weights: Iterable[Weight], config: Config | None = None) -> "Component":
        """Builds a component from weights and a config, without adjusting the config to the weights."""
        return cls(_GivenWeights(_by_name(weights)), config)

    @property
    def weights(self) -> Mapping[str, Weight]:
        """The dense and quantized weights, by their unquantized names. Refuses an unknown quantized format."""
        return self.holdings.weights

    @property
    def quantized(self) -> Mapping[str, Quantized]:
        return self.holdings.quantized

    @property
    def dense(self) -> Mapping[str, Dense]:
        return self.holdings.dense

    @property
    def tensors(self) -> Mapping[str, Node]:
        """The stored tensors, by name. These are there even when the weights cannot be decoded."""
        return self.holdings.tensors

    @property
    def scaling_records(self) -> dict[str, Node]:
        """The lazy contents of the files that tell how the channels are or were scaled, by their names."""
        records = {filenames.CHANNEL_SCALING: self.scaling, filenames.UNDONE_SCALING: self.undone_scaling}
        return {name: record.as_json() for name, record in records.items() if record}

    @property
    def fits_in_folder(self) -> bool:
        """Whether every weight's format can be saved in a folder of safetensors files."""
        if self.holdings.is_from_folder:
            return True
        return all(weight.format.convention.fits_in_folder for weight in self.quantized.values())

    def with_weights(self, weights: Iterable[Weight], renamed: Mapping[str, str] | None = None) -> "Component":
        """The component with exactly these weights, and its quantization config updated to match.

        `renamed` gives the new name of each weight that is the same one as before.
        """
        by_name = _by_name(weights)
        if by_name == self.weights:
            return self
        after = replace(self, holdings=_GivenWeights(by_name), weight_files={})
        if not self.quantized and not after.quantized:
            return after
        after.tensors  # noqa: B018  # Refuses names that clash, in the step that caused it.
        entry = self._describe(after, renamed or {})
        after = replace(
            after, metadata=marks.mended_header(self.metadata, self.quantized, after.quantized, renamed or {})
        )
        if not after.quantized and after.config:
            after = after.with_config(marks.without_params_entry(after.config, self.config_name))
        return after.with_quantization_config(entry)

    def replacing(self, weights: Iterable[Weight]) -> "Component":
        """The component with these weights added, or in place of those of the same names."""
        return self.with_weights({**self.weights, **_by_name(weights)}.values())

    def rearranged(self, weights: Iterable[Weight]) -> "Component":
        """The component with exactly these weights. Unlike `with_weights`, it leaves the config as it is."""
        return replace(self, holdings=_GivenWeights(_by_name(weights)), weight_files={})

    def _describe(self, after: "Component", renamed: Mapping[str, str]) -> Config:
        if not after.quantized:
            return {}
        formats = {renamed.get(name, name): weight.format for name, weight in self.quantized.items()}
        added = [weight for name, weight in after.quantized.items() if formats.get(name) is not weight.format]
        leader = added[0] if added else next(iter(after.quantized.values()))
        return leader.format.convention.describe(Change(self, after, added, renamed))

    def with_config(self, config: Config | None) -> "Component":
        if config == self.config:
            return self
        return replace(self, config=config, config_file=None)

    def with_quantization_config(self, entry: Config) -> "Component":
        if entry == self.quantization_config:
            return self
        return self.with_config(configs.with_quantization_config(self.config or {}, entry))

    def with_declared_dtype(self, dtype: DType) -> "Component":
        if self.config is None:
            return self
        return self.with_config(configs.with_dtype(self.config, dtype))

    def setting(self, *keys: str) -> Any:
        """Looks up the first of `keys` that the config sets, at its top level or in `text_config` or the like."""
        return setting(self.config, *keys)

    @cached_property
    def settings(self) -> ModelSettings:
        """The config's settings that affect what the model computes, with transformers' defaults filled in."""
        return ModelSettings(self.config)

    @property
    def quantization_config(self) -> Config:
        """The config's description of the quantized weights. Empty if there is none."""
        return configs.quantization_config(self.config, self.config_name)

    @cached_property
    def architecture(self) -> Architecture:
        return architecture_of(self.setting("model_type"), self.weights)

    @cached_property
    def modules(self) -> Modules:
        """The modules that transformers builds for the config."""
        return Modules(self.config)

    @cached_property
    def ties(self) -> Ties:
        """Whether the output head is the embedding, and their names."""
        return Ties(self.config, self.modules, self.tensors)

    @cached_property
    def served(self) -> Served:
        """How vLLM loads the model."""
        return served_as(self.config)

    @property
    def expert_layout(self) -> ExpertLayout | None:
        """How fused expert tensors map to single experts' matrices: in transformers, or else in vLLM."""
        layout = self.architecture.experts
        if layout is not None and layout.methods != ():
            return layout
        return self.served.expert_layout or layout

    @cached_property
    def naming(self) -> "MlxNaming | None":
        """The mapping to mlx-lm's tensor layout, if some weights are named or arranged its way. Otherwise None."""
        is_marked = self.metadata.get("format") == "mlx" or configs.is_mlx_entry(self.quantization_config)
        if not is_marked and not any(
            len(one.shape) == 3 and is_matrix_stack(one.name) for one in self.weights.values()
        ):
            return None
        from lazyckpt.namings.mlx.naming import MlxNaming  # Here, so that other jobs start sooner.

        naming = MlxNaming(self.config, self.architecture.experts, self.weights)
        return naming if naming.changes_any(self.weights) else None

    @property
    def is_dense_and_rearranged(self) -> bool:
        """Whether it is an unquantized MLX save, in which some weights are not as transformers holds them."""
        is_marked = self.metadata.get("format") == "mlx" and not self.quantization_config
        return is_marked and not self.quantized and self.naming is not None

    def expert_stack(self, name: str, values: Node | None = None) -> expert_stacks.Stack | None:
        """Splits the fused 3-D experts weight `name` into per-expert matrices. None if it is not such a weight.

        If `values` is given, that tensor is split in place of the weight's own.
        """
        if values is None:
            weight = self.weights[name]
            if not isinstance(weight, Dense) or len(weight.shape) != 3:
                return None
            values = weight.node
        return expert_stacks.split(name, values, self.expert_layout, self.weights)

    def matrices(self, where: Callable[[expert_stacks.Stack], bool] = lambda stack: True) -> "Matrices":
        """All weights, with fused 3-D expert tensors split into per-expert matrices. `where` picks which to split."""
        found = Matrices(self)
        for name, weight in self.weights.items():
            stack = self.expert_stack(name) if len(weight.shape) == 3 else None
            if stack is None or not where(stack):
                found.weights[name] = weight
                continue
            if twice := some(single for single in stack.matrices if single in self.weights):
                raise RefusedError(f"{twice} is stored both alone and in a stack of experts. Drop the stale one.")
            found.stacks.append(stack)
            found.weights |= {single: Dense(single, node) for single, node in stack.matrices.items()}
        return found

    @cached_property
    def roles(self) -> Roles:
        return Roles(self.architecture, self.config, self.weights)

    def role(self, weight: Weight) -> Role:
        if isinstance(weight, Dense) and weight.node.dtype not in DENSE_FLOATS:
            return Role.OTHER
        return self.roles.of(weight.name, weight.shape)

    def draft_weights(self) -> list[Weight]:
        """The weight matrices of any multi-token prediction layers or speculative decoding head in this model."""
        return [weight for weight in self.weights.values() if self.roles.of(weight.name, weight.shape) is Role.DRAFT]

    def dense_modules(self) -> list[str]:
        """Every module that a loader might take for a quantized linear layer, but that is dense."""
        floats = {name: weight for name, weight in self.dense.items() if weight.dtype in DENSE_FLOATS}
        matrices = [name for name, weight in floats.items() if len(weight.shape) == 2]
        layers = [name for name in matrices if name.endswith(".weight")]
        unstored = [head for head in self.architecture.tied_heads if f"{head}.weight" not in self.weights]
        # transformers replaces a layer's experts as one module, whichever way they are stored.
        experts = dict.fromkeys(filter(None, map(experts_module, floats)))
        if experts:
            others = {experts_module(name) for name in self.weights if name not in floats}
            experts = {module: None for module in experts if module not in others}
        return [*map(module_of, layers), *unstored, *self.modules.other_linear_names(layers, self.quantized), *experts]

    @property
    def declared_dtype(self) -> DType | None:
        dtype = find_dtype(self.setting("dtype", "torch_dtype"))
        return dtype if dtype in DENSE_FLOATS else None

    def main_dtype(self, least_rank: int = 2) -> DType | None:
        """The most common float dtype, by element count, of dense weights with at least `least_rank` axes."""
        counts: Counter[DType] = Counter()
        for weight in self.dense.values():
            if weight.dtype in DENSE_FLOATS and len(weight.shape) >= least_rank:
                counts[weight.dtype] += weight.node.nbytes // weight.dtype.itemsize
        return max(counts, key=counts.__getitem__, default=None)

    def own_dtype(self) -> DType:
        """The dtype that quantized weights are decoded to, unless the user says otherwise."""
        return self.declared_dtype or self.main_dtype() or BFLOAT16

    def dtype_after_cast(self, name: str, source: DType, target: DType) -> DType:
        """The dtype that a weight gets when the model is cast to `target`: that one, or float32 where it needs that.

        In 16 bits, a router's bias may lose the small differences by which it chooses among the experts.
        """
        is_narrowed = target.itemsize < FLOAT32.itemsize <= source.itemsize or (source, target) == (FLOAT16, BFLOAT16)
        return FLOAT32 if is_narrowed and self.modules.stays_float32(name) else target


@dataclass(eq=False)
class Matrices:
    """A component's weights with experts one by one, as `[out, in]` matrices, however they are stored."""

    component: Component
    weights: dict[str, Weight] = field(default_factory=dict)
    stacks: list[expert_stacks.Stack] = field(default_factory=list)
    """The stacks whose matrices are among `weights`."""

    def put_back(self, changed: Iterable[Weight]) -> Component:
        """Writes changed weights back into the model. Split experts are fused again, unless one is now quantized."""
        weights = dict(self.component.weights)
        new = _by_name(changed)
        for stack in self.stacks:
            if new.keys().isdisjoint(stack.matrices):
                continue
            singles = [new.pop(name, self.weights[name]) for name in stack.matrices]
            nodes = [single.node for single in singles if isinstance(single, Dense)]
            if len(nodes) == len(singles):
                weights[stack.name] = Dense(stack.name, stack.join(nodes))
            else:
                del weights[stack.name]
                weights |= _by_name(singles)
        return self.component.with_weights((weights | new).values())


def _by_name(weights: Iterable[Weight]) -> dict[str, Weight]:
    by_name: dict[str, Weight] = {}
    for weight in weights:
        if by_name.setdefault(weight.name, weight) is not weight:
            raise RefusedError(f"Two weights would be called {weight.name}. Rename or drop one of them.")
    return by_name
