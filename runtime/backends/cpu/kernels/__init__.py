"""Numba kernels: the outer loops and the threads. They know no weight format or instruction set.

Importing a module here compiles it or loads it from the cache, so go through `build`.
Kernels allocate nothing, and check every shape before they use an address.
"""
