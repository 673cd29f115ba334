"""What runs inside Triton's Python backend, and the model repository that configures it."""
