"""An HTTP server for clients of OpenAI's and Anthropic's protocols. `serving.serve` runs it."""
