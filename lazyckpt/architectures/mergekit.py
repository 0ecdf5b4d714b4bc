"""How mergekit divides a model's tensors among the slices of a recipe, and which experts it merges together."""

import re

BEFORE_LAYERS = re.compile(r"emb(?!ed_out)|(?:^|\.)w[tp]e\.|relative_pe")
"""Of the tensors outside the layers, matches those that go with the first slice. The others go with the last."""

SINGLE_EXPERTS = frozenset({"afmoe", "glm4_moe"})
"""The model types whose experts it merges one by one. Those of other types it fuses first, as transformers does."""
