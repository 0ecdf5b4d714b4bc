"""What the edits of a language model's shape require of a checkpoint."""

from lazyckpt.architectures import drafts
from lazyckpt.errors import RefusedError
from lazyckpt.model import ROOT, Component, Model


def editable_language_model(model: Model, step: str) -> Component:
    """The top-level model whose layers or vocabulary are to be edited. Refuses one with no config or a draft head."""
    root = model.root
    if not root.tensors:
        raise RefusedError(f"{step}: the weights lie in subfolders. Open one with subfolder= (--subfolder).")
    if not root.config:
        raise RefusedError(f"{step} needs the model's config. Open its folder, or add one with with_config (--set).")
    heads = [
        f"{folder}/"
        for folder, part in model.components.items()
        if folder != ROOT and part.tensors and drafts.algorithm_of(part.config or {}, part.tensors, in_subfolder=True)
    ]
    if drafts.embedded_algorithms(root.tensors):
        heads.append("among its tensors")
    if heads:
        raise RefusedError(
            f"{step}: the model has a draft head ({heads[0]}), which would no longer fit it. Drop that first."
        )
    return root
