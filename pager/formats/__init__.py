"""Where tensors lie in GGUF and safetensors files, from their headers."""
