"""The imatrix that `calibrate` writes, against llama.cpp's own programs."""

import numpy as np
import pytest

from lazyckpt import Checkpoint, RefusedError
from lazyckpt.cli import main
from tests import llama_cpp
from tests.containers.gguf.models import PROSE, write_model

_WIDE = {"hidden_size": 256, "intermediate_size": 256}


@pytest.mark.filterwarnings("ignore:.*experts saw fewer")
@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", _WIDE),
        ("gpt2", {"n_embd": 256}),
        ("qwen3_5_moe_text", {"hidden_size": 256, "linear_num_value_heads": 16}),
        ("granitemoe", _WIDE),
        ("deepseek_v3", _WIDE),
    ],
)
def test_it_has_llama_imatrixs_values_and_llama_quantize_takes_it(model_type, changes, tmp_path):
    source = Checkpoint.open(write_model(tmp_path / "source", model_type, **changes))
    source.save(tmp_path / "m.gguf")
    (tmp_path / "text.txt").write_text(PROSE)
    options = ("-c", 128, "-b", 128, "--chunks", 2, "-t", 1, "--no-ppl", "-fa", "off", "-ctk", "f32", "-ctv", "f32")
    llama_cpp.run(
        "imatrix", "-m", tmp_path / "m.gguf", "-f", tmp_path / "text.txt", "-o", tmp_path / "t.gguf", *options
    )
    (ids,) = llama_cpp.token_ids(tmp_path / "m.gguf", [PROSE.removesuffix("\n")])
    source.calibrate([ids[:128], ids[128:256]]).save(tmp_path / "ours.gguf")

    ours, theirs = (llama_cpp.read(tmp_path / name)[1] for name in ("ours.gguf", "t.gguf"))
    # Routers are never quantized, and the keys of latent attention have no inputs in transformers.
    compared = [name for name in theirs if not any(part in name for part in ("gate_inp", "attn_k_b", "attn_v_b"))]
    for name in compared:
        assert ours[name][1][0] == theirs[name][1][0], name
        found, expected = ours[name][2].ravel(), theirs[name][2].ravel()
        # An expert's statistics are blended with its layer's.
        assert np.linalg.norm(found - expected) < (0.25 if "exps" in name else 0.01) * np.linalg.norm(expected), name

    llama_cpp.run(
        "quantize", "--imatrix", tmp_path / "ours.gguf", tmp_path / "m.gguf", tmp_path / "q.gguf", "iq4_nl", 1
    )
    source.quantize("iq4_nl", calibration=tmp_path / "ours.gguf").save(tmp_path / "again.gguf")
    assert Checkpoint.open(tmp_path / "again.gguf").verify(tmp_path / "q.gguf", max_error=0)
    # From the data itself, importance differs only by rounding. The keys of latent attention then get none at all.
    direct = source.quantize("iq4_nl", calibration=[ids[:128], ids[128:256]])
    assert all("kv_b_proj" in name for name in direct.verify(tmp_path / "q.gguf", max_error=0.02).failures)


def test_the_command_writes_one_and_refuses_a_model_that_llama_cpp_lacks(tmp_path):
    source = write_model(tmp_path / "source", "llama")
    (tmp_path / "text.txt").write_text(PROSE)
    assert main(["calibrate", str(source), str(tmp_path / "i.gguf"), "--data", str(tmp_path / "text.txt")]) == 0
    keys, _ = llama_cpp.read(tmp_path / "i.gguf")
    assert keys["general.type"] == "imatrix" and str(tmp_path) not in str(keys)
    with pytest.raises(RefusedError, match="only with hidden_act"):
        Checkpoint.open(source).with_config({"hidden_act": "relu"}).calibrate([list(range(200))]).save(
            tmp_path / "j.gguf"
        )
