"""An HTTP server for clients of OpenAI's and Anthropic's protocols. `run.serve` runs it."""
