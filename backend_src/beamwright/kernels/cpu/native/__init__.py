"""What the CPU kernels are written with: pointers, vectors and torch's threads, inside Numba."""
