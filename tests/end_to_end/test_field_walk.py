from tests.support.field_walk import walk_fields


def test_every_field_acts_under_every_spelling(tiny):
    walk_fields(tiny)
