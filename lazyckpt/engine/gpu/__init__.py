"""Computes chunks on GPUs. Only `cuda`, `recording` and `pipeline` import torch, so choosing a device need not."""
