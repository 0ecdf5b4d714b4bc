"""The same jobs, done by the tools that people use today.

peers.py JOB SOURCE TARGET [ARGUMENT]
"""

import json
import sys
from pathlib import Path

SHARD_SIZE = "1200MB"


def llmcompressor(source: str, target: str, scheme: str) -> None:
    from llmcompressor import model_free_ptq

    model_free_ptq(source, target, scheme=scheme, ignore=["lm_head", "model.embed_tokens"], device="cpu")


def llmcompressor_gptq(source: str, target: str, ids_file: str, scheme: str, observer: str) -> None:
    """With its defaults, which include activation order. Integer groups are of 64."""
    import torch
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from transformers import AutoTokenizer

    settings = preset_name_to_scheme(scheme, ["Linear"])
    settings.weights.observer = observer
    settings.weights.group_size = min(settings.weights.group_size, 64)
    sequences = torch.tensor(json.loads(Path(ids_file).read_text()))
    batches = torch.utils.data.DataLoader([{"input_ids": ids, "attention_mask": ids * 0 + 1} for ids in sequences])
    model = _load(source)
    recipe = GPTQModifier(config_groups={"linear": settings}, ignore=["lm_head"])
    oneshot(model=model, processor=AutoTokenizer.from_pretrained(source), dataset=batches, recipe=recipe)
    model.save_pretrained(target, save_compressed=True)


def auto_round(source: str, target: str, ids_file: str, steps: str = "200") -> None:
    """Symmetric int4 in groups of 64, with its default of 200 steps for each layer. It saves the decoded weights."""
    import torch
    from auto_round import AutoRound

    samples = [torch.tensor([ids]) for ids in json.loads(Path(ids_file).read_text())]
    data = {"dataset": samples, "nsamples": len(samples), "seqlen": samples[0].shape[1]}
    rounder = AutoRound(source, scheme="W4A16", group_size=64, iters=int(steps), device_map="cpu", **data)
    rounder.quantize_and_save(target, format="fake", inplace=True)
    (subfolder,) = Path(target).iterdir()
    for file in subfolder.iterdir():
        file.rename(Path(target, file.name))


def mlx_dwq(source: str, target: str, ids_file: str, bits: str) -> None:
    """mlx-lm's own command with its defaults, but for the data. Four of the sequences also validate it."""
    from mlx_lm.quant import dwq

    samples = [(ids, 0) for ids in json.loads(Path(ids_file).read_text())]
    dwq.load_data = lambda *arguments: (samples, samples[:4])
    sys.argv[1:] = ["--model", source, "--mlx-path", target, "--bits", bits]
    dwq.main()


def compressed_tensors(source: str, target: str) -> None:
    from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer, convert_checkpoint

    convert_checkpoint(source, target, CompressedTensorsDequantizer(source, ignore=["re:.*norm$"]))


def _load(source: str, **options: object):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(source, dtype="bfloat16", **options)


def transformers(source: str, target: str) -> None:
    _load(source).save_pretrained(target, max_shard_size=SHARD_SIZE)


def bitsandbytes(source: str, target: str) -> None:
    from transformers import BitsAndBytesConfig

    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    _load(source, quantization_config=config, device_map="cpu").save_pretrained(target, max_shard_size=SHARD_SIZE)


def peft(source: str, target: str, adapter: str) -> None:
    from peft import PeftModel

    merged = PeftModel.from_pretrained(_load(source), adapter).merge_and_unload()
    merged.save_pretrained(target, max_shard_size=SHARD_SIZE)


def transformers_mxfp4(source: str, target: str) -> None:
    from transformers import Mxfp4Config

    model = _load(source, quantization_config=Mxfp4Config(dequantize=True))
    model.save_pretrained(target, max_shard_size=SHARD_SIZE, save_original_format=False)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
