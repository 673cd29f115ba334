"""Which tokens to compute next, and where their keys and values live. Free of torch."""
