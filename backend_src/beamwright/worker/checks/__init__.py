"""Compares kernels, networks and graphs with a reference, before any request can use them."""
