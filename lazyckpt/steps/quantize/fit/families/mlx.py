"""The widths and group sizes that each module of an MLX model may have."""

from collections.abc import Mapping

from lazyckpt.formats.codecs.mlx_affine import BITS, GROUPS
from lazyckpt.formats.scheme import Scheme
from lazyckpt.formats.schemes import MlxScheme
from lazyckpt.steps.quantize.fit.scheme_menu import SchemeMenu


class MlxMenu(SchemeMenu):
    """Each of mlx-lm's modules, such as a linear layer or a stack of experts, may have any affine format."""

    most_fitting = MlxScheme(group_size=min(GROUPS))

    def _schemes(self) -> Mapping[str, Scheme]:
        return {f"{bits}-bit/{group}": MlxScheme(bits, group) for bits in BITS for group in GROUPS}


MENU = MlxMenu
