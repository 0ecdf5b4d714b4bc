"""Decode an FP8 checkpoint, such as Grok-2's, and optionally compare it with the original."""

import argparse
import sys

from lazyckpt import Checkpoint

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--input", required=True, help="the FP8 model: a folder or a Hub repo")
parser.add_argument("--output", help="where to write the dense model")
parser.add_argument("--verify", metavar="ORIGINAL", help="compare every tensor with this model")
parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
parser.add_argument("--no-save", action="store_true", help="write nothing, even with --output")
arguments = parser.parse_args()

dense = Checkpoint.open(arguments.input).dequantize(arguments.dtype)
if arguments.verify:
    print(comparison := dense.verify(arguments.verify))
    if not comparison.ok:
        sys.exit(1)
if arguments.output and not arguments.no_save:
    print(dense.save(arguments.output))
elif not arguments.verify:
    print(dense.explain())
