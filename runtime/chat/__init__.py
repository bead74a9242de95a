"""A conversation: its transcript, how that is rendered, and the turns that an engine answers."""
