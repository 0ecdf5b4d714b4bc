"""Random chains, shapes, dtypes, caps, shard sizes and containers, against whole tensors in torch."""

import json
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from lazyckpt import Checkpoint
from lazyckpt.engine import budget
from lazyckpt.graph import chunking
from tests.steps.reference import FORMATS
from tests.support import computed, read_tensors, weights, write_checkpoint

DTYPES = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])


class Chain:
    """Applies each step to a checkpoint and to plain tensors."""

    def __init__(self, data, folder):
        self.draw, self.folder, self.files = data.draw, folder, 0
        dtype, self.tensors = self.draw(DTYPES), {"steps": torch.tensor(7)}
        for layer in range(self.draw(st.integers(1, 3))):
            rows, columns = 32 * self.draw(st.integers(1, 7)), 32 * self.draw(st.integers(1, 7))
            self.tensors[f"layers.{layer}.fc.weight"] = weights(rows, columns, seed=layer, dtype=dtype, scale=0.3)
            self.tensors[f"layers.{layer}.fc.bias"] = weights(self.draw(st.integers(0, 9)), dtype=dtype)
        self.checkpoint = Checkpoint.open(self.draw(st.sampled_from([self.as_shards, self.as_torch_file]))())

    def path(self, suffix=""):
        self.files += 1
        return self.folder / f"{self.files}{suffix}"

    def as_shards(self):
        names, cut = self.draw(st.permutations(list(self.tensors))), self.draw(st.integers(1, len(self.tensors) - 1))
        return write_checkpoint(
            self.path(), [{name: self.tensors[name] for name in part} for part in (names[:cut], names[cut:])]
        )

    def as_torch_file(self):
        by_columns = {
            name: tensor.T.contiguous().T if tensor.ndim == 2 else tensor for name, tensor in self.tensors.items()
        }
        torch.save(by_columns, path := self.path(".pt"))
        return path

    def matrices(self):
        return sorted(name for name, tensor in self.tensors.items() if tensor.ndim == 2)

    def round_trip(self):
        format = self.draw(st.sampled_from(list(FORMATS)))
        rounded, options = FORMATS[format]
        names = self.draw(st.lists(st.sampled_from(self.matrices()), min_size=1, unique=True))
        dtype = self.tensors[names[0]].dtype
        self.tensors |= {name: rounded(self.tensors[name]) for name in names}
        how = self.draw(st.sampled_from(["fake", "fused", "saved"]))
        if how == "fake":
            self.checkpoint = self.checkpoint.fake_quantize(format, include=names, **options)
            return
        self.checkpoint = self.checkpoint.quantize(format, include=names, **options)
        if how == "saved":
            self.reopen()
        self.checkpoint = self.checkpoint.dequantize(dtype)

    def cast(self):
        dtype = self.draw(DTYPES)
        self.tensors = {name: t.to(dtype) if t.is_floating_point() else t for name, t in self.tensors.items()}
        self.checkpoint = self.checkpoint.cast(dtype)

    def merge(self):
        """The factors are small whole numbers, so that the product is exact in any order."""
        name, rank = self.draw(st.sampled_from(self.matrices())), self.draw(st.integers(1, 20))
        rows, columns = self.tensors[name].shape
        down, up = (
            weights(*shape, seed=rank, dtype=torch.float32, scale=2).round()
            for shape in ((rank, columns), (rows, rank))
        )
        adapter, module = self.path(), name.removesuffix(".weight")
        adapter.mkdir()
        factors = {f"base_model.model.{module}.lora_A.weight": down, f"base_model.model.{module}.lora_B.weight": up}
        save_file(factors, adapter / "adapter_model.safetensors")
        (adapter / "adapter_config.json").write_text(
            json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank / 128})
        )
        self.tensors[name] = (self.tensors[name].float() + up @ down / 128).to(self.tensors[name].dtype)
        self.checkpoint = self.checkpoint.lora_merge(adapter, rounding="nearest")

    def map(self):
        name = self.draw(st.sampled_from(self.matrices()))
        self.tensors[name] = self.tensors[name].roll(3, -1)
        self.checkpoint = self.checkpoint.map(lambda rows: rows.roll(3, -1), include=name)

    def rename(self):
        self.tensors = {f"outer.{name}": tensor for name, tensor in self.tensors.items()}
        self.checkpoint = self.checkpoint.rename(lambda name: f"outer.{name}")

    def drop(self):
        if len(self.matrices()) > 1:
            name = self.draw(st.sampled_from(self.matrices()))
            del self.tensors[name]
            self.checkpoint = self.checkpoint.drop(name)

    def reopen(self):
        self.checkpoint = Checkpoint.open(self.save(self.draw(st.sampled_from(["", ".zarr"]))))

    def save(self, suffix):
        target, threads = self.path(suffix), self.draw(st.integers(1, 5))
        options = {"threads": threads, "max_shard_size": self.draw(st.sampled_from([1, 30_000, "5GB"]))}
        with pytest.MonkeyPatch.context() as patch:
            # These tensors are small, so the chunks have to shrink with them.
            patch.setattr(chunking, "_SMALLEST_CHUNK", 256)
            patch.setattr(budget, "_USUAL_CHUNK", self.draw(st.sampled_from([1, 5000, 40_000, 1 << 22])))
            cap = self.checkpoint.explain(target, **options).min_memory * self.draw(st.sampled_from([1, 4]))
            self.checkpoint.save(target, max_memory=cap, **options)
        return target


STEPS = [Chain.round_trip] * 4 + [Chain.merge, Chain.cast, Chain.map, Chain.rename, Chain.drop, Chain.reopen]


@pytest.mark.filterwarnings("ignore::lazyckpt.LazyCkptWarning")
@settings(max_examples=120, phases=[Phase.generate])  # Shrinking would compile kernel after kernel.
@given(st.data())
def test_a_random_chain_equals_the_reference(data):
    with tempfile.TemporaryDirectory() as folder:
        chain = Chain(data, Path(folder))
        for step in data.draw(st.lists(st.sampled_from(STEPS), min_size=1, max_size=4)):
            note(step.__name__)
            step(chain)
        saved = read_tensors(chain.save(""))
        torch.testing.assert_close(saved, chain.tensors, rtol=0, atol=0)
        torch.testing.assert_close(computed(chain.checkpoint), chain.tensors, rtol=0, atol=0)
        name, rows = data.draw(st.sampled_from(chain.matrices())), slice(data.draw(st.integers(0, 31)), None, 3)
        assert torch.equal(chain.checkpoint[name][rows, 5:-7].torch(), chain.tensors[name][rows, 5:-7])
