"""Named conversations: a file of rows, and a companion with the transcript."""
