"""Weight tying: whether a model's output head is its input embedding, and under which names."""

from collections.abc import Collection
from functools import cached_property

from lazyckpt.architectures import drafts
from lazyckpt.architectures.configs import Config, setting
from lazyckpt.architectures.modules import Modules
from lazyckpt.architectures.names import CLASS_WITH_HEAD, head_beside, is_numbered


class Ties:
    """Tells which output heads are tied to which embeddings, from a component's config and tensor names."""

    def __init__(self, config: Config | None, modules: Modules, stored_names: Collection[str]) -> None:
        self._config = config
        self._modules = modules
        self._stored_names = stored_names

    @cached_property
    def is_tied(self) -> bool:
        """Whether loading ties the output head to the embedding. For an unknown model type, the config decides."""
        if self._modules.is_known:
            return self._modules.is_tied
        flag = setting(self._config, *drafts.TIED_KEYS)
        if flag is not None or not self._config:
            return flag is True
        # Older configs leave the flag out when it is true.
        classes = setting(self._config, "architectures")
        predicts_tokens = not classes or CLASS_WITH_HEAD.search(str(classes)) is not None
        return predicts_tokens and not any(map(drafts.DECODER_HEAD.fullmatch, self._outside_layers))

    @cached_property
    def embeddings(self) -> dict[str, str]:
        """Maps each tied output head to the embedding that it shares. An unstored head has its usual name."""
        if not self.is_tied:
            return {}
        modules = self._modules
        if modules.is_known:
            stored = {modules.short_name(modules.loaded(name).names[0]): name for name in self._outside_layers}
            pairs = ((f"{head}.weight", f"{table}.weight") for head, table in modules.facts.ties.items())
            return {
                stored.get(head, modules.full_name(head)): stored[table] for head, table in pairs if table in stored
            }
        embedding = next(filter(drafts.DECODER_EMBEDDING.fullmatch, self._outside_layers), None)
        if embedding is None:
            return {}
        head = next(filter(drafts.DECODER_HEAD.fullmatch, self._outside_layers), None)
        return {head or head_beside(embedding) or "lm_head.weight": embedding}

    @property
    def unstored_heads(self) -> dict[str, str]:
        """Maps each tied output head that no file stores to the embedding that it shares."""
        return {head: table for head, table in self.embeddings.items() if head not in self._outside_layers}

    @cached_property
    def _outside_layers(self) -> dict[str, None]:
        """The `.weight` names of the modules outside the repeated layers, whether quantized or not."""
        names = (name for name in self._stored_names if "layers." not in name and not is_numbered(name))
        parts = (name.rpartition(".") for name in names)
        return dict.fromkeys(f"{module}.weight" for module, _, leaf in parts if "weight" in leaf)
