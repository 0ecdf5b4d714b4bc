"""The base of the conventions, which keeps a quantization config true as its weights change."""

from dataclasses import dataclass

from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.conventions import skip_lists
from lazyckpt.formats.conventions.vllm_layers import with_names_for_vllm
from lazyckpt.model import Change, Config, Convention, Quantized


@dataclass(frozen=True)
class BaseConvention(Convention):
    """The base of the classes that write or update `quantization_config` for one library, such as bitsandbytes.

    It is used directly for formats that lazyckpt reads but does not write, such as GPTQ and AWQ.
    """

    def describe(self, change: Change) -> Config:
        if not change.added:
            mended = self.mended(change)
            is_unchanged = mended == change.before.quantization_config
            return mended if is_unchanged else with_names_for_vllm(mended, change.after)
        if earlier := earlier_weights(change):
            _refuse_split_scales(earlier, change)
            if not self.can_share_config(change):
                raise _cannot_mix(earlier, change.added[0])
        return with_names_for_vllm(self.entry(change), change.after)

    def entry(self, change: Change) -> Config:
        """Writes a new quantization config for all weights that are quantized after the change."""
        first = change.added[0]
        raise RefusedError(f"{first.name} is {first.format.name} in a layout that lazyckpt only reads.")

    def can_share_config(self, change: Change) -> bool:
        """Whether one config can describe the added weights beside those that were quantized before."""
        if len({weight.format.name for weight in change.after.quantized.values()}) > 1:
            return False
        old = change.before.quantization_config
        return skip_lists.without_skip_list(old) == skip_lists.without_skip_list(self.entry(change))

    def mended(self, change: Change) -> Config:
        """Updates the old quantization config for modules that became dense or were renamed."""
        return skip_lists.mended(change)


def earlier_weights(change: Change) -> list[Quantized]:
    """The weights that were already quantized before this step, and still are."""
    if len(change.added) == len(change.after.quantized):
        return []
    added = {weight.name for weight in change.added}
    return [weight for name, weight in change.after.quantized.items() if name not in added]


def _refuse_split_scales(earlier: list[Quantized], change: Change) -> None:
    format = change.added[0].format
    alike = dict.fromkeys(weight.name for weight in earlier if weight.format.name == format.name)
    for names in format.codec.scale_sets([*alike, *(weight.name for weight in change.added)]):
        if 0 < sum(name in alike for name in names) < len(names):
            raise RefusedError(f"{some(names, 6)} share one {format.name} scale. Quantize them in the same call.")


def _cannot_mix(earlier: list[Quantized], added: Quantized) -> RefusedError:
    formats = dict.fromkeys(weight.format.name for weight in earlier)
    newcomer = added.format.name
    if newcomer in formats:
        newcomer += " with other settings"
    return RefusedError(
        f"The checkpoint is already quantized in part ({some(formats)}), and one config cannot describe that beside "
        f"{newcomer}. Only compressed-tensors' formats mix: fp8, int8, int4, nvfp4, and mxfp4 unless it packs whole "
        "stacks of experts. Choose from those, or call dequantize (--dequantize) first."
    )
