"""What vLLM does with a stored output head.

Like transformers, it uses one that is named `lm_head`, even where the config ties it to the embedding. But some of its
classes compute logits with the embedding, whatever is stored.
"""

from collections.abc import Iterator

from lazyckpt.formats.tied_head import standing_for
from lazyckpt.loaders.loader import Outcome, Problem
from lazyckpt.model import Component

_HEAD = "lm_head.weight"
_FAILING_ON_HEAD = ("Gemma2ForCausalLM", "Gemma3nForCausalLM")
_IGNORING_HEAD = ("CohereForCausalLM", "Cohere2ForCausalLM", "Cohere2MoeForCausalLM", "Zamba2ForCausalLM")


def problems(component: Component) -> Iterator[Problem]:
    """Finds a stored output head that vLLM fails on or ignores, as far as headers tell."""
    name = component.served.name
    if _HEAD not in component.tensors:
        return
    remedy = f"If it is a copy of the embedding, tie them and leave it out with drop (--drop {_HEAD})."
    if name in _FAILING_ON_HEAD:
        yield Problem(Outcome.FAILS, f"vLLM's {name} has no place for {_HEAD}, and fails. {remedy}")
    elif name in _IGNORING_HEAD and not component.ties.is_tied:
        yield Problem(Outcome.WRONG, f"vLLM's {name} ignores {_HEAD}, and uses the embedding instead. {remedy}")


def with_head_compared(component: Component) -> Component:
    """Adds a check that a stored tied `lm_head` equals the embedding, in models where vLLM ignores that head."""
    if component.served.name is None:
        return component
    modules = component.modules
    stored = (pair for pair in component.ties.embeddings.items() if all(name in component.tensors for name in pair))
    heads = (pair for pair in stored if modules.short_name(modules.loaded(pair[0]).names[0]) == _HEAD)
    head, embedding = next(heads, (None, ""))
    if head is None or (head.endswith(_HEAD) and component.served.name not in _IGNORING_HEAD):
        return component
    remedy = "To quantize for transformers alone, pass target='transformers' (--target transformers)."
    return component.replacing([standing_for(component.weights[embedding], component.weights[head], "vLLM", remedy)])
