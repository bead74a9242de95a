"""The bytes that the store and named conversations have in common."""
