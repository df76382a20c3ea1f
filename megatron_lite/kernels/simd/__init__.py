"""What the CPU kernels are written in: Numba, with a SIMD vector type, views of tensors, and PyTorch's threads.

Explicit vectors make the speed independent of the auto-vectoriser, and a kernel compiles in about a second.
"""
