"""Per-layer settings, against what transformers' own configs make of them."""

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lazyckpt import RefusedError
from lazyckpt.architectures import architecture_of
from lazyckpt.architectures.layers import LayerSettings
from lazyckpt.architectures.transformers_table import facts_of
from tools.transformers_table import model_types


def language_configs():
    parts = {facts_of(name).parts.get("text_config", ["", ""])[1] for name in model_types()}
    for model_type in sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *parts} & set(transformers.CONFIG_MAPPING)):
        try:
            config = transformers.CONFIG_MAPPING[model_type]()
        except Exception:  # Some have no defaults.
            continue
        if not config.sub_configs and isinstance(getattr(config, "num_hidden_layers", None), int):
            yield model_type, config


def varying_lists(config):
    lists = {key: value for key, value in config.to_dict().items() if isinstance(value, list)}
    by_layer = {key: value for key, value in lists.items() if len(value) == config.num_hidden_layers}
    # A list of the numbers of all layers has the same length.
    numbers = list(range(config.num_hidden_layers))
    return {key: value for key, value in by_layer.items() if len(set(map(str, value))) > 1 and value != numbers}


def test_a_list_that_a_config_leaves_out_is_spelled_out_or_refused():
    """Otherwise transformers would fill it in by the new numbers, and give a layer another's kind of attention."""
    wrong = {}
    followed = set()
    for model_type, config in language_configs():
        count = config.num_hidden_layers
        lists = varying_lists(config)
        bare = {key: value for key, value in config.to_dict().items() if key not in lists}
        for order in (
            [*range(1, count), 0],
            [*range(count // 2), *range(count // 2 + 1, count)],
            list(range(count)) * 2,
        ):
            if not lists:
                break
            try:
                changes = LayerSettings(bare, architecture_of(model_type, {}), count, order).changes()
            except RefusedError:
                continue
            try:
                rebuilt = type(config).from_dict(bare | changes).to_dict()
            except Exception:  # It does not load without the list, or with this order, which is no silent fault.
                continue
            followed.add(model_type)
            for key, value in lists.items():
                if rebuilt[key] != [value[old] for old in order]:
                    wrong.setdefault(key, set()).add(model_type)
    assert {key: " ".join(sorted(types)) for key, types in wrong.items()} == {}
    assert {"gemma2", "gemma3_text", "gpt_oss", "qwen3_next"} <= followed
