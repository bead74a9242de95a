"""The CPU backend: Numba kernels (`kernels`) around inner loops in LLVM IR (`codegen`)."""
