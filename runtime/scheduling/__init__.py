"""Decides what each step feeds, and records what it fed. It knows no model, tokenizer or pager."""
