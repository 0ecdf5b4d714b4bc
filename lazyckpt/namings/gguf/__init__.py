"""How llama.cpp names, arranges and describes each model type that it shares with transformers.

One record serves both writing a GGUF and reading one.
"""
