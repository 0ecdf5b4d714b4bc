"""The names under which loaders look for a model's configs, tokenizer and templates."""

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
