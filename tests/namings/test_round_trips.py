"""A naming's `backward` undoes its `forward`, and `Component.matrices` puts back what it took apart."""

import numpy as np
import pytest

from lazyckpt import RefusedError
from lazyckpt.engine.materialize import materialize
from lazyckpt.graph.dtypes import FLOAT32
from lazyckpt.graph.stored import constant
from lazyckpt.model import Component, Dense
from lazyckpt.namings.gguf.blueprint import Blueprint
from lazyckpt.namings.meta import MetaNaming
from lazyckpt.namings.mlx.naming import MlxNaming

SIZES = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 6}
MIXTRAL = {"model_type": "mixtral", **SIZES, "num_key_value_heads": 1, "num_local_experts": 3}
DEEPSEEK = {"model_type": "deepseek_v3", **SIZES, "num_key_value_heads": 2, "first_k_dense_replace": 1}
DEEPSEEK |= {
    "n_group": 1,
    "topk_group": 1,
    "num_experts_per_tok": 1,
    "n_routed_experts": 3,
    "moe_intermediate_size": 4,
    "q_lora_rank": 4,
    "kv_lora_rank": 6,
}
DEEPSEEK |= {"qk_rope_head_dim": 2, "qk_nope_head_dim": 4, "v_head_dim": 2}
STACK = "model.layers.0.mlp.experts.gate_up_proj"


def random_weights(shapes):
    generator = np.random.default_rng(0)
    return {name: constant(generator.standard_normal(shape, np.float32), FLOAT32) for name, shape in shapes.items()}


def weights_of(config):
    return random_weights({name: place.shape for name, place in Blueprint(config).places.items()})


def forward(naming, weights):
    sources = naming.sources(weights).items()
    return {tensor: naming.forward(tensor, {name: weights[name] for name in names}) for tensor, names in sources}


@pytest.mark.parametrize(
    ("config", "naming", "tensor", "shape"),
    [
        (MIXTRAL, Blueprint(MIXTRAL), "blk.1.ffn_up_exps.weight", (3, 8, 16)),
        (DEEPSEEK, Blueprint(DEEPSEEK), "blk.0.attn_k_b.weight", (2, 6, 4)),
        (MIXTRAL, MetaNaming(MIXTRAL), "layers.1.feed_forward.experts.2.w2.weight", (16, 8)),
        (DEEPSEEK, MlxNaming(DEEPSEEK, None), "model.layers.1.mlp.switch_mlp.down_proj.weight", (3, 16, 4)),
    ],
)
def test_backward_undoes_forward(config, naming, tensor, shape):
    weights = weights_of(config)
    tensors = forward(naming, weights)
    assert tensors[tensor].shape == shape
    covered = [name for name in weights if naming.locations(name)]
    assert isinstance(naming, MlxNaming) or covered == list(weights)
    at_once = {name: node for found in naming.all_backward(tensors).values() for name, node in found.items()}
    assert at_once.keys() == set(covered)
    for name in covered:
        for found in (naming.backward(name, tensors), at_once[name]):
            np.testing.assert_array_equal(materialize(found), materialize(weights[name]), name)


def test_a_stack_that_lacks_an_expert_is_refused():
    weights = weights_of(DEEPSEEK)
    del weights["model.layers.1.mlp.experts.1.up_proj.weight"]
    with pytest.raises(RefusedError, match=r"switch_mlp\.up_proj\.weight .* one is missing"):
        forward(MlxNaming(DEEPSEEK, None), weights)


def with_fused_experts(**others):
    weights = random_weights({STACK: (3, 8, 16), STACK.replace("gate_up", "down"): (3, 16, 4), **others})
    return Component.of((Dense(name, node) for name, node in weights.items()), {"model_type": "qwen3_moe"})


def test_a_changed_expert_goes_back_into_its_stack():
    component = with_fused_experts()
    matrices = component.matrices()
    assert len(matrices.weights) == 9
    zeros = Dense("model.layers.0.mlp.experts.1.up_proj.weight", constant(np.zeros((4, 16), np.float32), FLOAT32))
    changed = matrices.put_back([zeros])
    expected = materialize(component.tensors[STACK]).copy()
    expected[1, 4:] = 0
    assert changed.tensors.keys() == component.tensors.keys()
    np.testing.assert_array_equal(materialize(changed.tensors[STACK]), expected)


def test_an_expert_that_is_stored_alone_and_in_a_stack_is_refused():
    component = with_fused_experts(**{"model.layers.0.mlp.experts.0.up_proj.weight": (4, 16)})
    with pytest.raises(RefusedError, match="both alone and in a stack"):
        component.matrices()
