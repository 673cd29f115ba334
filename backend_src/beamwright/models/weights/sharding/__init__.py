"""Tensor parallelism: which part of each weight a rank holds, and how it comes to hold it."""
