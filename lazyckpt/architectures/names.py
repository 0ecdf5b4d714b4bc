"""The names that models give to their parts, and that libraries put around them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_NUMBERED = re.compile(r"(?:^|\.)\d+\.")
_PARAMETER = re.compile(r"\.weight(?:[._].*)?$|\.[^.]*$")
LAYER = re.compile(r"(?P<stack>[^.\d][^.]*(?:\.[^.\d][^.]*)*)\.(?P<number>\d{1,6})\.")
"""Matches the start of a name up to its first number, which is its layer's."""

# Leading parts that transformers adds, drops or reorders between a file and its model.
_MOVED_BY_LOADER = re.compile(r"(?:(?:model|transformer|language_model|text_model|thinker)\.)*")

WRAPPER = re.compile(r"(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\.")
"""Matches what torch.compile, FSDP, activation checkpointing and Lightning put into a name, at any depth."""
# Leading parts that say nothing of which weight is meant.
_LEADING_PARTS = re.compile(r"(?:(?:base_model|model|module|transformer|language_model|text_model)\.(?=.*\.))*")
MEANINGFUL_PREFIX = re.compile(r"vis(?:ion|ual)\w*|audio\w*|mtp\w*|eagle\w*|draft\w*|encoder|decoder|layers|\d+")
"""Leading parts without which a name would mean another weight."""

TOKEN_EMBEDDING = re.compile(
    r"(?:.+\.)?(?:embed_tokens|wte|word_embeddings?|embed_in|tok_embeddings|tokens_embed|shared)\.weight"
)
OUTPUT_HEAD = re.compile(r"(?:(?:model|language_model)\.)*(?:lm_head|embed_out|output)\.weight")
TOKEN_BIAS = re.compile(r"(?:head|embed_out|output|predictions|decoder|projector|logits)[._]bias$")
"""Matches the bias of an output head."""
TOKEN_COUNTS = ("vocab_size", "unpadded_vocab_size", "vocab_size_per_layer_input", "tgt_vocab_size")
"""The keys of a config that count the rows of a table of the language model's tokens."""
LEGACY_BUFFER = re.compile(r"(?:\.inv_freq|\.position_ids|\.(?:attn|attention)\.(?:masked_)?bias)$")
"""Matches a buffer that older releases of transformers saved, and that newer ones work out."""
CAUSAL_CLASS = re.compile(r".*(?:ForCausalLM|LMHeadModel)")
CLASS_WITH_HEAD = re.compile(r"CausalLM|LMHead|ConditionalGeneration|MaskedLM|ImageTextToText")
_PLAIN_HEADS = ("lm_head.weight", "embed_out.weight", "output_projection.weight", "proj_out.weight", "output.weight")
TASK_HEADS = ("score.", "classifier.", "qa_outputs.")
"""How the names begin of the heads that transformers adds for classifying and answering."""
KEY_AND_VALUE = ("k_proj", "v_proj")
"""Siblings that have equally many rows, even where the query has more."""
SPLIT_BY_INPUTS = tuple(
    f".{leaf}.weight" for leaf in ("o_proj", "out_proj", "down_proj", "w2", "wo", "fc2", "c_proj", "dense_4h_to_h")
)
"""How the names end of the matrices that tensor parallelism splits by columns."""
LATENT_MATRIX = "kv_b_proj.weight"
LATENT_KEYS = "embed_q.weight"
"""The first of the two stacks that stand for `LATENT_MATRIX` where latent attention is stored head by head."""
_MATRIX_STACK = re.compile(
    r"(?:\.(?:switch_mlp|switch_glu|experts)\.(?:(?:gate|up|down)_proj|fc[12])|embed_q|unembed_out)\.weight$"
)
CLIP_TEXT_WRAPPER = "text_model"
"""The module around the layers of a CLIP text encoder, which some checkpoints leave out."""

TOWER_NAMES = (
    r"vision\w*",
    "visual",
    "vit",
    "vpm",
    r"audio_\w+",
    r"\w*projector",
    "connector",
    "merger",
    "qformer",
    "mlp1",
    "sam_model",
    "resampler",
)
SHARED_BLOCK = r"shared_transf\w*"
SUBTREES = tuple(re.compile(rf"(.*\.)?({names})(\..*)?$") for names in ("|".join(TOWER_NAMES), SHARED_BLOCK))
"""Each matches all modules of a part that loaders rename, or repeat under names that no file has."""

DIFFUSION_FOLDERS = {"unet": ("unet", "transformer"), "diffusion_model": ("transformer", "unet")}
"""The folders of a pipeline that a trainer may mean. Trainers call any denoiser `unet`."""
DIFFUSION_PREFIXES = {
    "unet": ("model.diffusion_model.",),
    "diffusion_model": ("model.diffusion_model.",),
    "text_encoder": ("cond_stage_model.transformer.", "conditioner.embedders.0.transformer."),
}
"""Where a single-file Stable Diffusion checkpoint keeps each component."""

# Siblings that serving engines join into one matrix: those that must be present, and those that may be.
# A longer set comes before any that it overlaps. All but the last two are llmcompressor's.
_JOINED = (
    (("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj"), ("g_proj",)),
    (("q_proj", "k_proj", "v_proj", "b_proj", "forget_gate.f_a_proj"), ("g_proj",)),
    (("q_proj", "k_proj"), ("v_proj",)),
    (("q_a_proj", "kv_a_proj_with_mqa"), ("g_proj",)),
    (("gate_proj", "up_proj"), ()),
    (("w1", "w3"), ()),
    (("wq_a", "wkv_a_with_mqa"), ()),
    (("q_a_proj", "kv_proj"), ()),
    (("wq_a", "wkv"), ()),
    (("kv_proj", "gate_proj"), ()),
    (("wkv", "wgate"), ()),
    (("wk", "weights_proj"), ()),
    (("in_proj_qkv", "in_proj_z"), ()),
    (("in_proj_b", "in_proj_a"), ()),
)


_WITH_FEEDBACK = re.compile(
    r"\.(?:q_proj|q_b_proj|k_proj|o_proj|out_proj|up_proj|down_proj|output_linear|w2|w3)\.weight$"
)
_GATE_AND_UP = re.compile(r"\.(?:gate_up_proj|input_linear)\.weight$")


def rows_with_feedback(name: str, rows: int) -> range:
    """The rows of a matrix that gain when GPTQ passes errors between them. Those of values and gates lose by it."""
    if _GATE_AND_UP.search(name):
        return range(rows // 2, rows)
    return range(rows if _WITH_FEEDBACK.search(name) else 0)


def is_matrix_stack(name: str) -> bool:
    """Whether a 3-D tensor is one linear layer with an `[out, in]` matrix for each expert or for each head."""
    return _MATRIX_STACK.search(name) is not None


def unsplit(name: str) -> str:
    """Maps the name of latent attention's per-head `embed_q` to `kv_b_proj`. Other names are unchanged."""
    return name.removesuffix(LATENT_KEYS) + LATENT_MATRIX if name.endswith(LATENT_KEYS) else name


def without_wrappers(name: str) -> str:
    """A name without the modules that trainers wrap around a model's own."""
    return WRAPPER.sub("", name) if "._" in f".{name}" else name  # The test is much quicker than the pattern.


def weight_name_of(tensor: str) -> str:
    """The name of the dense weight that a stored tensor, such as `qweight` or `weight_scale`, is a part of."""
    return _PARAMETER.sub(".weight", tensor, count=1)


def module_of(name: str) -> str:
    return name.removesuffix(".weight")


def leaf_of(name: str) -> str:
    """The last component of a parameter's module name: `q_proj` for `layers.0.self_attn.q_proj.weight`."""
    return name.rpartition(".")[0].rpartition(".")[2]


def kind_of(name: str) -> str:
    """The name with `*` for the number of each layer and expert."""
    return _NUMBER.sub("*", name)


def numbered_as(kind: str, name: str) -> str:
    """Fills each `*` of a pattern such as `layers.*.mlp` with the layer and expert numbers found in `name`."""
    for number in _NUMBER.findall(name):
        kind = kind.replace("*", number, 1)
    return kind


def ancestors_of(module: str) -> list[str]:
    """Lists a module's parents and then itself: `a`, `a.b` and `a.b.c` for `a.b.c`."""
    parts = module.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]


def is_numbered(name: str) -> bool:
    """Whether a tensor lies in a numbered layer, block or expert."""
    return _NUMBERED.search(name) is not None


def is_within_layer(name: str) -> bool:
    """Whether a tensor lies in a numbered layer. A leading number does not count: it may number a whole model."""
    return re.search(r"\.\d+\.", name) is not None


def holds_experts(module: str) -> bool:
    """Whether a module is a layer's collection of experts, which has no weight of its own."""
    return module.endswith("experts")


def ending_of(module: str) -> str:
    """Strips leading parts such as `model.` or `language_model.`, which transformers may change on loading."""
    return _MOVED_BY_LOADER.sub("", module, count=1)


def unwrapped(name: str) -> str:
    """Normalizes a name for matching an adapter to its base: drops wrappers and prefixes such as `model.`."""
    name = without_wrappers(name)
    name = name.replace(".block_sparse_moe.", ".mlp.")
    name = _LEADING_PARTS.sub("", name, count=1)
    # Within a tower it is a wrapper. At the start of a name, it is the tower.
    return name.replace(".vision_model.", ".")


def is_in_tower(name: str) -> bool:
    """Whether a tensor belongs to a vision or audio encoder, or to its projector into the language model."""
    return SUBTREES[0].match(name) is not None


def is_in_shared_block(name: str) -> bool:
    """Whether a name lies in a block that several layers share, and that only one of them stores."""
    return SUBTREES[1].match(name) is not None


def can_untie(embedding: str, head: str) -> bool:
    """Whether `tie_word_embeddings=False` would separate only this output head from this embedding."""
    return head.endswith(_PLAIN_HEADS) and not embedding.endswith("shared.weight")


def head_beside(embedding: str) -> str | None:
    """The name of the output head that goes with an embedding, in a language model nested in a larger model."""
    outer, found, _ = embedding.rpartition(".model.embed_tokens.")
    if found and outer != "model":
        return f"{outer}.lm_head.weight"
    return None


def joined_sets(names: Iterable[str], known: Iterable[Sequence[str]] = ()) -> list[list[str]]:
    """Groups weight names into the sets that a serving engine fuses into one matrix, such as q, k and v.

    `known` lists further sets that this model fuses, by their last names, such as `("w1", "w3")`.
    """
    sets = _usual_sets(names)
    if unusual := [leaves for leaves in known if (tuple(leaves), ()) not in _JOINED]:
        return _merged(sets, unusual)
    return sets


def _merged(sets: list[list[str]], joined: Iterable[Sequence[str]]) -> list[list[str]]:
    """Merges sets of weight names, so that the sibling layers which `joined` lists as fused share one set."""
    set_of = {name: members for members in sets for name in members}
    for leaves in joined:
        endings = tuple(f".{leaf}.weight" for leaf in leaves)
        by_parent: dict[str, list[str]] = {}
        for name in [name for name in set_of if name.endswith(endings)]:
            members = set_of[name]
            first = by_parent.setdefault(module_of(name).rpartition(".")[0], members)
            if first is not members:
                first += members
                set_of |= dict.fromkeys(members, first)
                members.clear()
    return [members for members in sets if members]


def _usual_sets(names: Iterable[str]) -> list[list[str]]:
    free = dict.fromkeys(names)
    sets = []
    names_by_leaf: defaultdict[str, list[str]] = defaultdict(list)
    for name in free:
        names_by_leaf[module_of(name).rpartition(".")[2]].append(name)
    for required, optional in _JOINED:
        required_endings = [f"{leaf}.weight" for leaf in required]
        for first in names_by_leaf[required[0]]:
            parent = first.removesuffix(required_endings[0])
            members = [parent + ending for ending in required_endings]
            if not all(map(free.__contains__, members)):
                continue
            for leaf in optional:
                if (name := f"{parent}{leaf}.weight") in free:
                    members.append(name)
            for name in members:
                del free[name]
            sets.append(members)
    return sets + [[name] for name in free]
