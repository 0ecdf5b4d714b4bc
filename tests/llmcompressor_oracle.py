"""Runs in llmcompressor's own environment: one `model_free_ptq` call for each line of JSON on standard input."""

import json
import os
import sys
import traceback

if __name__ == "__main__":
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # The library prints as it works.
    from compressed_tensors.quantization import QuantizationScheme
    from llmcompressor import model_free_ptq

    for line in sys.stdin:
        source, target, scheme, ignore = json.loads(line)
        try:
            scheme = scheme if isinstance(scheme, str) else QuantizationScheme(**scheme)
            model_free_ptq(source, target, scheme=scheme, ignore=ignore, device="cpu")
            print(json.dumps(None), file=replies)
        except Exception:
            print(json.dumps(traceback.format_exc()), file=replies)
