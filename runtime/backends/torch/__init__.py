"""The operations in plain PyTorch: the reference that each kernel is tested against."""
