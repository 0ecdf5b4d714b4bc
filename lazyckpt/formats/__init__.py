"""Quantized formats. Each is a codec (`codecs/`) under a convention (`conventions/`).

`reading` recognises them in stored tensors, and `schemes` has the ones that users can ask for.
"""
