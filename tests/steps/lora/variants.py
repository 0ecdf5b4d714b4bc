"""The kinds of PEFT adapter that the tests train."""

import json

ATTENTION = ["q_proj", "o_proj"]
PATTERNS = {"rank_pattern": {"o_proj": 5, r"layers\.1\..*": 3}, "alpha_pattern": {r"1\.self_attn\.q_proj": 20}}
COMMON = {
    "plain": {},
    "rslora": {"use_rslora": True},
    "dora": {"use_dora": True},
    "patterns": PATTERNS,
    "bias": {"bias": "all"},
    "tokens": {"trainable_token_indices": [10, 5, 6, 7, 79, 0]},
    "embedding": {"target_modules": ["embed_tokens", "q_proj"]},
    "embedding-dora": {"target_modules": ["embed_tokens", "q_proj"], "use_dora": True},
    "head": {"target_modules": ["lm_head", "q_proj"]},
    "both-ends": {"target_modules": ["lm_head", "embed_tokens"]},
    "saved-head": {"modules_to_save": ["lm_head", "input_layernorm"]},
    "saved-embedding": {"modules_to_save": ["embed_tokens"]},
}
GPT2_NAMES = {"q_proj": "c_attn", "o_proj": "c_proj", "embed_tokens": "wte", "input_layernorm": "ln_1"}


def options_for(kind, variant):
    options = {"target_modules": ATTENTION} | variant
    if kind != "gpt2":
        return options
    text = json.dumps(options).replace("self_attn", "attn").replace("layers", "h")
    for name, spelling in GPT2_NAMES.items():
        text = text.replace(name, spelling)
    return json.loads(text)
