"""Runs the CUDA kernels' source on the CPU, under sanitizers. It needs Linux and GCC 12, and no nvcc."""
