"""What the Triton and the CUDA back end share: all but the kernels and the code that launches one."""
