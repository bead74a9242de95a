"""Safetensors to a smaller GGUF, for disks on which fewer bytes mean more tokens a second."""
