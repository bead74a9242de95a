"""Kernels that only some families need. Each module or package here is compiled by itself."""
