"""Whether a multimodal model's head is tied, against the models that transformers builds."""

import itertools

import pytest
import transformers

from lazyckpt.architectures.modules import Modules
from tools.transformers_models import classes_of, on_meta

TIED = "tie_word_embeddings"
TYPES = [(name, None) for name in ("mistral3", "gemma3", "qwen3_5", "qwen2_vl", "llama4", "llava")]


@pytest.mark.parametrize(("model_type", "text_type"), [*TYPES, ("llava", "gemma"), ("mistral3", "ministral3")])
def test_each_pair_of_flags_ties_as_in_transformers(model_type, text_type):
    config_class = transformers.CONFIG_MAPPING[model_type]
    text = {"num_hidden_layers": 1} | ({"model_type": text_type} if text_type else {})
    vision = {"num_hidden_layers": 1, "depth": 1}
    for outer, inner in itertools.product([{}, {TIED: False}, {TIED: True}], repeat=2):
        config = {"model_type": model_type, "text_config": text | inner, **outer}
        is_tied = Modules(config).is_tied
        model = on_meta(classes_of(model_type)[0], config_class.from_dict(config | {"vision_config": dict(vision)}))
        assert is_tied == bool(model.get_expanded_tied_weights_keys(all_submodels=True)), (outer, inner)
