"""The native runtime: a graph of operators, fusion passes over it, and Halide kernels for what they leave."""
