"""Synthetic models, for profiling a disk before downloading a real one."""
