"""Merges a mistral-finetune adapter into its base, as one safetensors file in the adapter's dtype.

python merge_lora.py --initial_model_ckpt consolidated.safetensors --lora_ckpt lora.safetensors \
    --dump_ckpt merged.safetensors
"""

import argparse
import sys

from lazyckpt import Checkpoint, LazyCkptError


def main() -> None:
    parser = argparse.ArgumentParser(description="Merge a mistral-finetune adapter, on any machine.")
    parser.add_argument("--initial_model_ckpt", required=True, help="the base: a safetensors or torch file")
    parser.add_argument("--lora_ckpt", required=True, help="the adapter: a safetensors or torch file")
    parser.add_argument("--dump_ckpt", required=True, help="the .safetensors file to write")
    parser.add_argument("--scaling", type=float, default=2.0, help="what multiplies B @ A (default: 2.0)")
    arguments = parser.parse_args()
    if not arguments.dump_ckpt.endswith(".safetensors"):
        parser.error("--dump_ckpt must end in .safetensors")

    try:
        adapter = Checkpoint.open(arguments.lora_ckpt)
        dtype = next((tensor.dtype for name, tensor in adapter.items() if "lora_" in name), None)
        merged = Checkpoint.open(arguments.initial_model_ckpt).lora_merge(
            arguments.lora_ckpt, scaling=arguments.scaling, dtype=dtype
        )
        # The cast reaches the tensors that the base keeps in a dtype other than its main one.
        print(merged.cast(dtype).save(arguments.dump_ckpt, overwrite=True))
    except LazyCkptError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
