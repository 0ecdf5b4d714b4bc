"""Recognises a speculative-decoding head that a checkpoint already has."""

from dataclasses import dataclass, replace

from lazyckpt.architectures.drafts import EMBEDDED_PREFIX, algorithm_of, embedded_algorithms
from lazyckpt.model import ROOT, Component, Model, key_of
from lazyckpt.steps.draft import modelopt
from lazyckpt.steps.draft.options import ALONE, MODELOPT, SUBFOLDER


@dataclass(frozen=True)
class ExistingHead:
    """A draft head that a checkpoint already has: its algorithm, and where it is stored."""

    algorithm: str
    layout: str
    folder: str = ROOT

    @property
    def place(self) -> str:
        """Where the draft head is stored, as a phrase for messages, such as "in draft/"."""
        if self.layout == SUBFOLDER:
            return f"in {self.folder}/"
        if self.layout == MODELOPT:
            return "among its tensors"
        return "as its only content"

    def component(self, model: Model) -> Component:
        """The draft head's weights and config, as they would be in a folder of their own."""
        if self.layout == MODELOPT:
            return modelopt.extract(model)
        return model.components[self.folder]

    def key(self, name: str) -> str:
        """The full name in the checkpoint, with folder or prefix, of one of the draft head's tensors."""
        if self.layout == MODELOPT:
            return EMBEDDED_PREFIX + name
        return key_of(self.folder, name)

    def removed_from(self, model: Model) -> Model:
        """The model without this draft head's tensors and files."""
        if self.layout == MODELOPT:
            return modelopt.remove(model)
        stale = [path for path in model.files if path.startswith(key_of(self.folder, ""))]
        return replace(
            model,
            components={folder: part for folder, part in model.components.items() if folder != self.folder},
            files={path: file for path, file in model.files.items() if path not in stale},
            left_behind={**model.left_behind, **dict.fromkeys(stale, "it belongs to the earlier draft head")},
        )


def find_heads(model: Model) -> list[ExistingHead]:
    """Every draft head of any kind: among the root's tensors, in a subfolder, or as the root itself."""
    embedded = embedded_algorithms(model.root.tensors)
    found = [ExistingHead(algorithm, MODELOPT) for algorithm in embedded]
    for folder, component in model.components.items():
        if not component.tensors or (folder == ROOT and embedded):
            continue
        in_subfolder = folder != ROOT
        if algorithm := algorithm_of(component.config or {}, component.tensors, in_subfolder=in_subfolder):
            layout = SUBFOLDER if in_subfolder else ALONE
            found.append(ExistingHead(algorithm, layout, folder))
    return found
