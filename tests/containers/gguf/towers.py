"""Tiny multimodal models with their image processors, and a judge of their towers' settings in libmtmd."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch

from lazyckpt import Checkpoint, RefusedError
from tests import llama_cpp
from tests.containers.gguf.models import VOCABULARY, add_tokenizer, distance, settings_of
from tests.settings_judge import Case, Finding, Outcome, auto_class_of, cases_of, config_from, random_model, write_case

_VIT = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4, "image_size": 16}
_VIT |= {"num_hidden_layers": 2, "num_attention_heads": 2}
_SIGLIP = _VIT | {"layer_norm_eps": 0.01}
_QWEN = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4, "depth": 3, "num_heads": 2, "out_hidden_size": 64}
_QWEN3 = _QWEN | {"num_position_embeddings": 16}
_DEEPSTACK = _QWEN3 | {"deepstack_visual_indexes": [2, 0]}
_GEMMA4 = {key: value for key, value in _VIT.items() if key != "image_size"}
_GEMMA4 |= {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 32, "rms_norm_eps": 0.01}
TOWERS = {
    "idefics3": _SIGLIP,
    "smolvlm": _SIGLIP,
    "gemma3": _SIGLIP,
    "qwen2_vl": {"embed_dim": 32, "hidden_size": 64, "mlp_ratio": 2, "patch_size": 4, "depth": 3, "num_heads": 2},
    "qwen2_5_vl": _QWEN | {"patch_size": 14, "fullatt_block_indexes": [1]},
    "qwen3_vl": _DEEPSTACK,
    "qwen3_vl_moe": _DEEPSTACK,
    "qwen3_5": _QWEN3,
    "qwen3_5_moe": _QWEN3,
    "qwen4_exp": _QWEN3,
    "mistral3": _VIT | {"image_size": 128, "num_hidden_layers": 3},
    "gemma4": _GEMMA4 | {"use_clipped_linears": True, "standardize": True},
}
COLOURS = {"image_mean": [0.3, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
BREAK = VOCABULARY - 3
TOLERANCE = 3e-3  # ggml's GELU is a table of float16.


def tiny_settings(model_type):
    changes = {"rms_norm_eps": 1e-5} if model_type == "mistral3" else {}
    if model_type.startswith("qwen3_vl"):
        changes["num_hidden_layers"] = 3
    return settings_of(model_type, **changes) | {"vision_config": TOWERS[model_type], "tie_word_embeddings": True}


def tiny_model(config):
    model = random_model(config)
    generator = torch.Generator().manual_seed(1)
    for name, tensor in model.state_dict().items():
        if name.endswith(("put_min", "put_max")):
            tensor.copy_((1 + torch.rand((), generator=generator)) * (1 if name.endswith("max") else -1))
        elif name.endswith(("std_bias", "std_scale")):
            tensor.copy_(torch.randn(tensor.shape, generator=generator))
    return model


def add_processor(folder, config, *, nested=False):
    """`nested` is how transformers 5 saves it."""
    tile = {"longest_edge": getattr(config.vision_config, "image_size", 0)}
    processor = COLOURS | {"do_normalize": True}
    if "vlm" in config.model_type or "idefics" in config.model_type:
        processor |= {"size": tile, "max_image_size": tile}
    name = "processor_config.json" if nested else "preprocessor_config.json"
    (folder / name).write_text(json.dumps({"image_processor": processor} if nested else processor))
    tokenizer = json.loads((add_tokenizer(folder) / "tokenizer.json").read_text())
    tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": BREAK, "content": "[IMG_BREAK]"})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def write_multimodal(folder, model_type, dtype=torch.float32, *, as_loaded=False):
    config = config_from(tiny_settings(model_type))
    tiny_model(config).to(dtype).save_pretrained(folder, save_original_format=not as_loaded)
    return add_processor(folder, config, nested=as_loaded)


def picture_for(config):
    """Noise, of a size that llama.cpp does not change. Where it may be, it is wider than high, and than a window."""
    vision = config.vision_config
    if config.model_type in ("idefics3", "smolvlm", "gemma3"):
        height = width = vision.image_size
    else:
        merges = ((config, "spatial_merge_size"), (vision, "spatial_merge_size"), (vision, "pooling_kernel_size"))
        token = vision.patch_size * next(getattr(*merge) for merge in merges if hasattr(*merge))
        height, width = 2 * token, 5 * token
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


@torch.no_grad()
def features_of(model):
    """What transformers gives the language model for `picture_for`, in the layout that llama.cpp has."""
    config, vision = model.config, model.config.vision_config
    mean, deviation = map(np.array, COLOURS.values())
    pixels = torch.tensor((picture_for(config) / 255 - mean) / deviation, dtype=torch.float32).permute(2, 0, 1)
    patch = vision.patch_size
    rows, columns = pixels.shape[1] // patch, pixels.shape[2] // patch
    grid = pixels[:, : rows * patch, : columns * patch].reshape(3, rows, patch, columns, patch)
    if config.model_type.startswith("qwen"):
        merge = vision.spatial_merge_size
        blocks = grid.reshape(3, rows // merge, merge, patch, columns // merge, merge, patch)
        patches = blocks.permute(1, 4, 2, 5, 0, 3, 6).reshape(rows * columns, 3, 1, patch**2)
        frames = patches.expand(-1, -1, vision.temporal_patch_size, -1).flatten(1)
        output = model.model.visual(frames, torch.tensor([[1, rows, columns]]))
        return torch.cat([output.pooler_output, *(getattr(output, "deepstack_features", None) or ())], 1).numpy()
    if config.model_type == "gemma4":
        positions = torch.tensor([[(column, row) for row in range(rows) for column in range(columns)]])
        arguments = grid.permute(1, 3, 2, 4, 0).reshape(1, rows * columns, -1), positions
    elif config.model_type == "mistral3":
        arguments = pixels[None], torch.tensor([pixels.shape[1:]])
    else:
        arguments = (pixels[None] if config.model_type == "gemma3" else pixels[None, None],)
    output = model.model.get_image_features(*arguments, return_dict=True).pooler_output
    features = torch.cat([part.reshape(-1, part.shape[-1]) for part in output])
    if config.model_type == "mistral3":
        ending = model.get_input_embeddings().weight[BREAK : BREAK + 1]
        lines = features.chunk(rows // config.spatial_merge_size)
        features = torch.cat([part for line in lines for part in (line, ending)][:-1])
    return features.numpy()


def error_in_llama_cpp(path, model):
    expected = features_of(model)
    tiles = llama_cpp.image_embeddings(path, path.with_name(f"mmproj-{path.name}"), picture_for(model.config))
    found = tiles[-1]
    if found.shape != expected.shape:
        return np.inf
    # libmtmd clears the rows for [IMG_BREAK] by multiplying unset memory by zero, which leaves any NaN that was there.
    is_break = (expected == model.get_input_embeddings().weight[BREAK, 0].item())[:, :1]
    return distance(np.where(is_break & np.isnan(found), expected, found), expected)


def judge(model_type, choose=list):
    """Yields a `Finding` for each setting of the tower and of the config's top level, changed or left out in turn."""
    settings = tiny_settings(model_type)
    usual = config_from(settings)
    inner = cases_of(settings["vision_config"] | {"model_type": usual.vision_config.model_type})
    cases = [
        *cases_of(settings),
        *(case._replace(section=settings | {"vision_config": case.section}) for case in inner),
    ]
    for case in [Case("", "as it is", settings), *choose(case for case in cases if case.key != "tie_word_embeddings")]:
        yield Finding(case.key, case.label, *_outcome(case))


def _outcome(case):
    try:
        config = config_from(case.section)
        with torch.device("meta"):
            if auto_class_of(config).from_config(config).num_parameters() > 3_000_000:
                return (Outcome.INVALID,)
        model = tiny_model(config)
        expected = features_of(model)
    except Exception as error:
        return Outcome.INVALID, repr(error)[:200]
    if not expected.size or not np.isfinite(expected).all():
        return (Outcome.INVALID,)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        write_case(folder, model, case.section if case.is_verbatim else None)
        try:
            Checkpoint.open(add_processor(folder, config)).save(Path(scratch, "m.gguf"))
            error = error_in_llama_cpp(Path(scratch, "m.gguf"), model)
        except RefusedError as refusal:
            is_named = case.key and (case.key in str(refusal) or ("rope" in case.key and "rope_" in str(refusal)))
            return Outcome.REFUSED if is_named else Outcome.UNNAMED, str(refusal)
        except AssertionError as failure:
            return Outcome.BROKEN, str(failure)[-400:]
    # Rounding errors grow from layer to layer.
    limit = TOLERANCE * max(1, config.vision_config.num_hidden_layers / 4)
    return Outcome.FOLLOWED if error < limit else Outcome.SILENT, f"{error:.2g}"
