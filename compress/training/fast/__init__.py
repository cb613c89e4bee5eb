"""Faster training on a CPU: Halide kernels stand in for the layers on which PyTorch spends most of a step."""
