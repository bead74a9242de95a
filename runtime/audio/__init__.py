"""Sound as a prompt: `decode` gives samples, `spectrum` their codes, and `frames` their keys."""
