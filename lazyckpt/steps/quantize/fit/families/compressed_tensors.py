"""The formats of compressed-tensors that vLLM loads side by side.

FP8 and MXFP4 are not among them. vLLM may round their activations too, which the prediction does not count, and int8
and int4 leave less error in the same bytes.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from lazyckpt.architectures.experts import experts_module, is_expert
from lazyckpt.formats.codecs.integer import Integers
from lazyckpt.formats.scheme import Candidate, Scheme
from lazyckpt.formats.schemes import USUAL_GROUP_SIZES, Int4Scheme, Int8Scheme, Nvfp4Scheme
from lazyckpt.loaders import LOADERS, vllm_gpus
from lazyckpt.model import Format
from lazyckpt.steps.quantize.assignment import Assignment
from lazyckpt.steps.quantize.by_scheme import may_span_gpus
from lazyckpt.steps.quantize.fit.menu import FormatOption
from lazyckpt.steps.quantize.fit.scheme_menu import SchemeMenu

_EXPERTS_ALIKE = (
    "All experts have one format, since transformers would misread several. "
    "For vLLM alone, target='vllm' (--target vllm) lets each layer's experts have their own."
)


class CompressedTensorsMenu(SchemeMenu):
    """Each set of matrices that vLLM joins, and each layer's experts, may be int4, nvfp4 or int8."""

    most_fitting = Int4Scheme(min(USUAL_GROUP_SIZES))

    def assignment(self, options: Sequence[FormatOption]) -> Assignment:
        assignment = super().assignment(options)
        if self._is_for_transformers and any(is_expert(group.pieces[0].matrix.name) for group in self.groups):
            return replace(assignment, notes=(*assignment.notes, _EXPERTS_ALIKE))
        return assignment

    @property
    def _is_for_transformers(self) -> bool:
        return LOADERS["transformers"] in self._base.loaders

    def _schemes(self) -> Mapping[str, Scheme]:
        schemes: dict[str, Scheme] = {"nvfp4": Nvfp4Scheme()}
        for size in USUAL_GROUP_SIZES:
            schemes[f"int4/{size}"] = Int4Scheme(size)
            schemes[f"asymmetric int4/{size}"] = Int4Scheme(size, asymmetric=True)
            schemes[f"int8/{size}"] = Int8Scheme(size)
        return schemes

    def _joined(self, names: Sequence[str]) -> Iterable[Sequence[str]]:
        layers: dict[str | None, list[str]] = defaultdict(list)
        for matrix in self._chosen.matrices:
            if is_expert(matrix.name):
                layer = None if self._is_for_transformers else experts_module(matrix.name)
                layers[layer].append(self._stack_of.get(matrix.name, matrix.name))
        return [*super()._joined(names), *layers.values()]

    def _offered(self, matrices: Sequence[Candidate], formats: dict[str, Format]) -> Mapping[str, Format | None]:
        has_experts = any(is_expert(matrix.name) for matrix in matrices)
        if has_experts:
            formats = {name: format for name, format in formats.items() if self._serves_experts(format)}
        if may_span_gpus(self._model, self._base.loaders):
            split = vllm_gpus.split_by_inputs(matrices)

            def most_gpus(format: Format) -> int:
                return vllm_gpus.most_gpus(self._model.root, ((weight, format.codec) for weight in split))

            wanted = most_gpus(self.most_fitting.format)
            formats = {name: format for name, format in formats.items() if most_gpus(format) >= wanted}
        return formats if has_experts else super()._offered(matrices, formats)

    def _serves_experts(self, format: Format) -> bool:
        """Whether the loaders read experts in a format. transformers ignores their global scales and zero points."""
        codec = format.codec
        return not codec.has_zeros if isinstance(codec, Integers) else not self._is_for_transformers


MENU = CompressedTensorsMenu
