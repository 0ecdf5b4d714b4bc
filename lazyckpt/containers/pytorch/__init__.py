"""PyTorch's files and distributed checkpoints, read without torch and without running their pickles."""
