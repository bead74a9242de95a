"""The automatic store: state on disk that any prompt can find."""
