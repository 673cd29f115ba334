"""Benchmarks. `python -m scripts.bench [names]` runs them, and each is a module that runs alone."""
