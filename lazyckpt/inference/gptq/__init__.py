"""GPTQ with activation order, searched scales and drift correction. docs/accuracy.md gives the method."""
