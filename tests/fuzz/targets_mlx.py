"""The configs of the model types that go to MLX, on the way there and back."""

import json

from lazyckpt.architectures.settings_table import schema_of
from lazyckpt.namings.mlx.naming import MlxNaming
from lazyckpt.namings.mlx.table import LANGUAGE_MODELS, MODEL_TYPES, MULTIMODAL, records_of, wrapped
from tests.fuzz import Target, mutate_json

_ROPE = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 2.0, "mscale": 1.0, "partial_rotary_factor": 0.5}


def _section(name):
    model_type = LANGUAGE_MODELS[name].config_type or name
    own = {"model_type": model_type, "num_hidden_layers": 8, "rope_parameters": _ROPE, "per_layer_config": {}}
    if model_type == "lfm2_moe":  # It has no default.
        own["layer_types"] = ["conv", "full_attention"] * 4
    if model_type == "step3p5":
        own["rope_theta"] = [100.0] * 8
    return schema_of(model_type).defaults | own


def seeds(folder):
    for name in MODEL_TYPES:
        if name in MULTIMODAL:
            text = _section(next(iter(MULTIMODAL[name].languages.values())))
            yield json.dumps({"model_type": name, "text_config": text, "vision_config": {"patch_size": 4}}).encode()
        else:
            yield json.dumps(_section(name) | {"model_type": name}).encode()


def run(folder, data):
    try:
        config = json.loads(data)
    except (ValueError, RecursionError):
        return
    if isinstance(config, dict) and (records := records_of(config := wrapped(config))):
        MlxNaming(config, None, {"language_model.model.norm.weight": None}).locations("model.layers.0.kv_b_proj.weight")
        records.unfollowed(config)
        records.unfollowed(records.config_for_mlx(config, is_tied=False)[0])


TARGETS = {"mlx-config": Target(seeds, run, mutate_json)}
