"""The step loop, its request queue and the in-process API."""
