"""The names under which loaders look for a model's weights, configs, tokenizer and templates."""

import re
from collections.abc import Iterable

from lazyckpt.storage import splits

CONFIGS = (
    *("config.json", "params.json", "generation_config.json", "adapter_config.json", "configuration.json"),
    *("hf_quant_config.json", "quantize_config.json", "quant_config.json", "quantization_config.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "audio_tokenizer_config.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("image_processor_config.json", "feature_extractor_config.json", "open_clip_config.json"),
    *("model_index.json", "modular_model_index.json", "scheduler_config.json"),
    *("config_sentence_transformers.json", "sentence_bert_config.json", "router_config.json", "config_setfit.json"),
    *("wordembedding_config.json", "whitespacetokenizer_config.json", "phrasetokenizer_config.json"),
    *("decision.json", "decision_config.json", "judge_config.json"),
)
"""The JSON config files, in which the library that saved them may have left a local path."""

OTHER_SIDE_FILES = (
    *("tokenizer.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "tekken.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "sentencepiece.model", "tiktoken.model"),
    *("spm.model", "spm_char.model", "source.spm", "target.spm", "bpe.codes", "dict.txt", "prophetnet.tokenizer"),
    *("entity_vocab.json", "target_vocab.json", "vocab-src.json", "vocab-tgt.json", "normalizer.json"),
    *("word_shape.json", "word_pronunciation.json", "emoji.json", "byte_maps.json", "alphabet.json"),
    *("chat_template.jinja", "chat_template.json", "SYSTEM_PROMPT.txt"),
    *("modules.json", "speaker_embeddings_path.json", "artifact.metadata", "model_config.yaml"),
)

CARD = "README.md"
MANIFEST = "lazyckpt.json"
CHANNEL_SCALING = "channel_scaling.json"
UNDONE_SCALING = "undone_channel_scaling.json"

# Not llama.cpp's files: each is a model of its own, with its config and tokenizer inside it.
WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|ot|onnx|onnx_data|tflite|nemo|distcp)(\.index(\.\w+)?\.json)?"
)


def has_model(paths: Iterable[str]) -> bool:
    """Whether any file at the top of a folder holds weights. An imatrix has the same ending, and holds none."""
    files = (path for path in paths if "/" not in path and not path.endswith(f"imatrix{splits.ENDING}"))
    return any(path.endswith(splits.ENDING) or WEIGHTS.fullmatch(path) for path in files)
