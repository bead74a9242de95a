"""The protocols of operations that only some families need: see `Backend.extension`."""
