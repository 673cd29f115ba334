"""Runs a plan on Triton, and sends what a dialect writes of it."""
