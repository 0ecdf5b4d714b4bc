"""Recognises a speculative-decoding head that a checkpoint already has."""

import re
from dataclasses import dataclass, replace

from lazyckpt.architectures.drafts import EMBEDDED_PREFIX
from lazyckpt.model import ROOT, Component, Model, key_of
from lazyckpt.transforms.draft import eagle3, modelopt
from lazyckpt.transforms.draft.options import ALONE, MODELOPT, SUBFOLDER

_EMBEDDED = re.compile(r"(?:^|\.)(eagle|medusa|dflash)_(?:module|heads?)\.")
_HEAD_CLASS = re.compile(r"eagle3|^eagle|eagle$|medusa|dflash|speculator", re.IGNORECASE)
_EAGLE3_NORMS = ("layers.0.hidden_norm.weight", "midlayer.hidden_norm.weight")


@dataclass(frozen=True)
class Existing:
    algorithm: str
    layout: str
    folder: str = ROOT

    @property
    def place(self) -> str:
        return {SUBFOLDER: f"in {self.folder}/", MODELOPT: "among its tensors", ALONE: "as its only content"}[
            self.layout
        ]

    def component(self, model: Model) -> Component:
        return modelopt.extract(model) if self.layout == MODELOPT else model.components[self.folder]

    def key(self, name: str) -> str:
        """How one of the head's tensors is known in the whole checkpoint."""
        return EMBEDDED_PREFIX + name if self.layout == MODELOPT else key_of(self.folder, name)

    def removed_from(self, model: Model) -> Model:
        if self.layout == MODELOPT:
            return modelopt.remove(model)
        stale = [path for path in model.files if path.startswith(key_of(self.folder, ""))]
        return replace(
            model,
            components={folder: part for folder, part in model.components.items() if folder != self.folder},
            files={path: file for path, file in model.files.items() if path not in stale},
            left_behind={**model.left_behind, **dict.fromkeys(stale, "it belongs to the earlier draft head")},
        )


def find_heads(model: Model) -> list[Existing]:
    kinds = {match[1] for match in map(_EMBEDDED.search, model.root.tensors) if match}
    found = [Existing(_embedded_eagle(model.root) if kind == "eagle" else kind, MODELOPT) for kind in sorted(kinds)]
    for folder, component in model.components.items():
        if component.tensors and not (folder == ROOT and kinds) and (algorithm := _algorithm(component, folder)):
            found.append(Existing(algorithm, SUBFOLDER if folder else ALONE, folder))
    return found


def _embedded_eagle(root: Component) -> str:
    """The first EAGLE reads one hidden state, so it has no `fc` or one that is narrower than three."""
    if any(EMBEDDED_PREFIX + name in root.tensors for name in _EAGLE3_NORMS):
        return eagle3.NAME
    shapes = [node.shape for name, node in root.tensors.items() if name.endswith(f"{EMBEDDED_PREFIX}fc.weight")]
    return eagle3.NAME if shapes and len(shapes[0]) == 2 and shapes[0][1] >= 3 * shapes[0][0] else "eagle"


def _algorithm(component: Component, folder: str) -> str | None:
    config = component.config or {}
    if declared := config.get("speculators_model_type"):
        return str(declared)
    if any(name in component.tensors for name in _EAGLE3_NORMS):
        return eagle3.NAME
    if "medusa_num_heads" in config:
        return "medusa"
    if "fc.weight" in component.tensors and "layers.0.self_attn.q_proj.weight" in component.tensors:
        return "dflash" if "dflash_config" in config else "eagle"
    # At the root, a class's name proves nothing: some whole models are called Eagle.
    classes = config.get("architectures") if folder else None
    names = (_HEAD_CLASS.search(str(name)) for name in (classes if isinstance(classes, list) else ()))
    return next((match[0].lower() for match in names if match), None)
