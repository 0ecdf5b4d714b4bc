"""GPTQ with scales chosen in the loop, row feedback and channel scaling. docs/accuracy.md gives the method."""
