"""Tiny checkpoints. Each module ends with `TINY`, a `spec.Tiny` for each `model_type`."""
