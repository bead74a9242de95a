"""One module for each protocol, which reads a `ParsedRequest` and writes its answer."""
