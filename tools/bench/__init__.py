"""Benchmarks. Whatever is measured runs in a process of its own."""
