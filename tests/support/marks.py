import pytest


def extended(*values, **named):
    """Parameters that `make test` leaves to `make test-all`."""
    return pytest.param(*values, marks=pytest.mark.extended, **named)
