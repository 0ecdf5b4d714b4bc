"""Unusual settings for a tiny model of each type of encoder. Its hidden states stand in for logits."""

from tests.containers.gguf.tiny.decoders import THETA

_MODERN_ROPES = {"full_attention": THETA, "sliding_attention": THETA | {"rope_theta": 70.0}}
SETTINGS = {
    "bert": {"pad_token_id": 0},
    "roberta": {"pad_token_id": 1, "type_vocab_size": 1},
    "xlm-roberta": {"pad_token_id": 1, "type_vocab_size": 1},
    "modernbert": {"num_hidden_layers": 4, "local_attention": 12, "pad_token_id": 0, "rope_parameters": _MODERN_ROPES},
}
