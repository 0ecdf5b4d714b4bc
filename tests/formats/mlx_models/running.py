"""Runs converted models in mlx-lm."""

import json
from pathlib import Path

import mlx.core as mx
import mlx.nn
import numpy as np
import transformers
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import dequantize_model, load_model, save_config, save_model
from safetensors.numpy import load_file

from lazyckpt import Checkpoint
from lazyckpt.architectures.configs import language_setting
from tests.settings_judge import IDS, auto_class_of, config_from, logits_of, random_model
from tests.support import read_config, read_tensors, write_checkpoint

mx.disable_compile()  # On a CPU it runs a C++ compiler for each new function.
EMBEDDING = r"re:.*\.(embed_tokens|wte|embed_in|word_embeddings|embeddings)\.weight"


def write_tiny(settings, folder):
    model = random_model(config_from(settings))
    model.save_pretrained(folder)
    return model


def loaded_logits(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    model, info = auto_class_of(config).from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not any(info.values()), info
    return logits_of(model)


def logits_in(model, ids=IDS):
    """As in generation: the prompt goes through the cache, and its last token by itself."""
    cache = make_prompt_cache(model)
    parts = [model(mx.array([part]), cache=cache)[0] for part in (ids[:-1], ids[-1:])]
    return np.array(mx.concatenate(parts).astype(mx.float32))


def step_alone(source):
    """Takes the language model out of a saved Step-3.7, as Step-3.5 is published."""
    config = read_config(source)
    tensors = {name: each for name, each in read_tensors(source).items() if name.startswith(("model.", "lm_head"))}
    text = config["text_config"] | {"tie_word_embeddings": "lm_head.weight" not in tensors}
    return write_checkpoint(source.with_name("alone"), tensors, text)


def converted_logits(source):
    """mlx-lm's logits for a saved model that lazyckpt converted, with none of the error of quantizing.

    Only the embedding is quantized, and the loaded model gets the original back. So no router is tipped by a rounding.
    """
    if read_config(source)["model_type"] == "step3p7":
        source = step_alone(source)
    output = Path(source).with_name("mlx")
    Checkpoint.open(source).quantize("mlx", bits=8, group_size=32, include=EMBEDDING).save(output, overwrite=True)
    context = language_setting(read_config(output), "max_position_embeddings")
    try:
        model, _ = load_model(output)
        ((path, quantized),) = (
            item for item in model.named_modules() if isinstance(item[1], mlx.nn.QuantizedEmbedding)
        )
        ending = f".{path.rpartition('.')[2]}.weight"
        (weight,) = (
            each for name, each in load_file(Path(source, "model.safetensors")).items() if name.endswith(ending)
        )
        original = mlx.nn.Embedding(quantized.num_embeddings, quantized.dims)
        original.weight = mx.array(weight)
        model.update_modules(tree_unflatten([(path, original)]))
        return logits_in(model, IDS[:context])
    except Exception as error:
        raise AssertionError(f"mlx-lm raised {error!r:.300}") from error


def train_adapter(base, folder, kind, keys=None):
    """The model with the adapter on, and the adapter as `mlx_lm.lora` saves it."""
    model, _ = load_model(base)
    model.freeze()
    parameters = {"rank": 4, "scale": 3.0, "dropout": 0.0} | ({"keys": keys} if keys else {})
    linear_to_lora_layers(model, 1, parameters, use_dora=kind == "dora")
    mx.random.seed(0)
    trained = [
        (key, value + 0.05 * mx.random.normal(value.shape)) for key, value in tree_flatten(model.trainable_parameters())
    ]
    model.load_weights(trained, strict=False)
    folder.mkdir()
    for name in ("adapters", "0000100_adapters"):
        mx.save_safetensors(str(folder / f"{name}.safetensors"), dict(trained))
    config = {"fine_tune_type": kind, "num_layers": 1, "lora_parameters": parameters, "iters": 100}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return model


def write_dense(source, folder):
    """Has mlx-lm save a model unquantized, and returns its logits. Of a multimodal one it saves the language model."""
    quantized = Checkpoint.open(source).quantize("mlx", bits=8, group_size=32, include=EMBEDDING)
    quantized.save(folder.with_name("ours"))
    model, config = load_model(folder.with_name("ours"))
    save_model(folder, dequantize_model(model))
    config = {key: value for key, value in config.items() if not key.startswith("quantization")}
    save_config(config, folder / "config.json")
    return logits_in(model)
