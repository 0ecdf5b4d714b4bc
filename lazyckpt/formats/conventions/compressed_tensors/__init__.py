"""compressed-tensors, which llmcompressor writes: https://github.com/vllm-project/compressed-tensors."""
