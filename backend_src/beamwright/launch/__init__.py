"""Finding, starting and watching the Triton server. Nothing here imports torch."""
