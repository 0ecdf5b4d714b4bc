"""Tiny models that can read text, and data for them."""

import json
import warnings

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.support import llama_tensors, write_checkpoint

START = 256
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
TEXT = "Grüße aus dem Gebirge: 雪が降っています。 It has snowed for three days now.\nThe pass is shut.\n" * 8


def write_reader(folder, template=TEMPLATE, **sizes):
    """A small Llama whose tokens are bytes, after one that starts a text."""
    write_checkpoint(folder, *llama_tensors(vocabulary=START + 8, **sizes))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", START)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def random_ids(sequences=6, length=40, seed=0):
    return torch.randint(5, 90, (sequences, length), generator=torch.Generator().manual_seed(seed)).tolist()


def saved(checkpoint, path, **options):
    with warnings.catch_warnings(action="ignore"):
        checkpoint.save(path, **options)
    return path
