"""The vocabulary that kernels are written in, and how they are compiled and launched on the CPU and on CUDA."""
