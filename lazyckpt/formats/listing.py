"""A folder's tensors and config as they are stored, and the checks that conventions make on them."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from lazyckpt.architectures import Role, Roles, architecture_of
from lazyckpt.architectures.configs import Config, setting
from lazyckpt.errors import RefusedError
from lazyckpt.formats.codecs import fp4
from lazyckpt.formats.codecs.transposed import Transposed
from lazyckpt.formats.descriptors import read_descriptors
from lazyckpt.graph.dtypes import DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.model.configs import quantization_config
from lazyckpt.model.marks import params_entry
from lazyckpt.model.weights import Codec, Format, Parts, Quantized, spell

_NAMING_KEYS = ("quant_method", "format", "quant_algo", "checkpoint_format", "version")


class Listing:
    """A checkpoint folder's raw tensors and config, with the lookups and checks used to detect quantized weights."""

    def __init__(
        self, tensors: Mapping[str, Node], config: Config | None, config_name: str, metadata: Mapping[str, str]
    ) -> None:
        self.tensors = tensors
        self.config_name = config_name
        self.entry = quantization_config(config, config_name)
        self.params_entry = params_entry(config, config_name)
        self.metadata = metadata
        self._config = config
        self._formats: dict[Format, Format] = {}
        self._in_use: dict[tuple[str, ...], tuple[str, ...]] = {}

    @cached_property
    def variant(self) -> str:
        """The config's quantization method as text for error messages, such as " (quant_method 'awq')"."""
        named = [f"{key} {self.entry[key]!r}" for key in _NAMING_KEYS if isinstance(self.entry.get(key), str)]
        return f" ({', '.join(named)})" if named else ""

    def weight(
        self,
        name: str,
        shape: Shape,
        format: Format,
        parts: Parts | None = None,
        dtype: DType | None = None,
        companions: tuple[str, ...] = (),
    ) -> Quantized:
        """Builds a quantized weight from the stored tensors (codes, scales) that its format names.

        `parts` replaces those tensors for decoding, if they must be reshaped first. `companions` are name templates of
        optional tensors that belong to the weight, such as `{module}.input_scale`.
        """
        format = self._formats.setdefault(format, format)
        stored = tuple([self.tensors[spelled] for spelled in spell(format.names, name)])
        present = tuple([(template, self.tensors[key]) for template, key in self.find(companions, name)])
        return Quantized(name, shape, format, parts or stored, stored, dtype, present)

    def find(self, templates: tuple[str, ...], name: str) -> list[tuple[str, str]]:
        """Fills in name templates such as `{weight}_scale`, and returns (template, name) for each that is stored."""
        if templates not in self._in_use:
            self._in_use[templates] = self._those_in_use(templates)
        templates = self._in_use[templates]
        if not templates:
            return []
        spelled = zip(templates, spell(templates, name), strict=True)
        return [(template, key) for template, key in spelled if key in self.tensors]

    def _those_in_use(self, templates: tuple[str, ...]) -> tuple[str, ...]:
        """Keeps the name templates, such as `{weight}_scale`, whose suffix some tensor has, to speed up lookups."""
        endings = tuple(spell(templates, ""))
        names = [name for name in self.tensors if name.endswith(endings)]
        pairs = zip(templates, endings, strict=True)
        return tuple(template for template, ending in pairs if any(name.endswith(ending) for name in names))

    def oriented(self, name: str, codec: Codec, shape: Shape) -> tuple[Codec, Shape]:
        """Returns a weight's codec and dense shape, both transposed if the weight belongs to a Conv1D layer."""
        if self._roles.of(name, shape[::-1]) is Role.CONV1D:
            return Transposed(codec), shape[::-1]
        return codec, shape

    @cached_property
    def _roles(self) -> Roles:
        architecture = architecture_of(setting(self._config, "model_type"), self.tensors)
        return Roles(architecture, self._config, self.tensors)

    def read(self, names: Iterable[str]) -> dict[str, bytes]:
        """Reads the bytes of small metadata tensors, such as `weight_shape`, in as few reads as possible."""
        return read_descriptors({name: self.tensors[name] for name in names})

    def require(self, name: str, dtypes: Sequence[DType], *shapes: Shape) -> Node:
        """Returns a stored tensor. Refuses one that is missing, or has none of `dtypes` or of the given `shapes`."""
        node = self.tensors.get(name)
        if node is None:
            raise RefusedError(f"{name} is missing, and its weight cannot be decoded without it. Is a shard missing?")
        if node.dtype in dtypes and (not shapes or node.shape in shapes):
            return node
        expected = " or ".join(map(str, dtypes))
        if shapes:
            expected += f" of shape {list(shapes[0])}"
        raise RefusedError(
            f"{name}: expected {expected}, found {node.dtype} of shape {list(node.shape)}. "
            "It does not fit its weight or the quantization_config, or is of a variant that lazyckpt does not read."
        )

    def require_matrix(self, name: str, dtypes: Sequence[DType]) -> Node:
        node = self.require(name, dtypes)
        if len(node.shape) != 2 or 0 in node.shape:
            raise RefusedError(
                f"{name}: expected a matrix, found shape {list(node.shape)}, which lazyckpt does not read."
            )
        return node

    def require_groups(self, codes_name: str, scales_name: str, group: int) -> Shape:
        """The dense shape of packed 4-bit floats. Refuses them unless there is one scale for each group."""
        codes = self.tensors[codes_name]
        scales = self.tensors[scales_name]
        if len(codes.shape) >= 2 and scales.shape:
            *leading, groups = scales.shape
            if fp4.dense_shape(codes) == (*leading, groups * group):
                return fp4.dense_shape(codes)
        raise RefusedError(
            f"{codes_name} has shape {list(codes.shape)}, and {scales_name} of shape {list(scales.shape)} is not one "
            f"scale for each {group} four-bit values. It is damaged, or in a format that lazyckpt does not "
            f"read{self.variant}."
        )
