"""One module a protocol: its parameters, which become an `Ask`, and the writer of its answers."""
