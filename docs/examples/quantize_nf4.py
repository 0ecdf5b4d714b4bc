"""Rounds a .nemo model's linear weights through NF4, so that an adapter trained with QLoRA runs on it as plain LoRA.

    python docs/examples/quantize_nf4.py --input_name_or_path base.nemo --output_path rounded.nemo

It needs neither NeMo nor a GPU, and streams the model in a few hundred megabytes.
"""

import argparse
import sys

from lazyckpt import Checkpoint, LazyCkptError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--input_name_or_path", required=True, help="the .nemo to read, on disk or on the Hub")
    parser.add_argument("--output_path", required=True, help="the .nemo to write")
    parser.add_argument(
        "--target_modules",
        default="linear_qkv,linear_proj,linear_fc1,linear_fc2",
        help="the modules to round, separated by commas (default: %(default)s)",
    )
    arguments = parser.parse_args()
    # The last star takes in grouped experts, whose weights are numbered: linear_fc1.weight0.
    patterns = [f"*{module.strip()}.weight*" for module in arguments.target_modules.split(",") if module.strip()]
    try:
        model = Checkpoint.open(arguments.input_name_or_path)
        print(model.fake_quantize("nf4-nemo", include=patterns).save(arguments.output_path, container="nemo"))
    except LazyCkptError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
