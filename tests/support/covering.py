"""A covering array: few groups, among which any two things that go together meet."""

from itertools import combinations


def cover_pairs(count, go_together, size, rng):
    """Groups of at most `size` of the numbers below `count`, each filled greedily."""
    allowed = {frozenset(pair) for pair in combinations(range(count), 2) if go_together(*pair)}
    unmet, groups = set(allowed), []
    while unmet:
        group = sorted(rng.choice(sorted(unmet, key=sorted)))
        while len(group) < size:
            offers = {at: {frozenset((at, each)) for each in group} for at in range(count)}
            gains = {at: len(pairs & unmet) for at, pairs in offers.items() if pairs <= allowed}
            if not any(gains.values()):
                break
            group.append(max(gains, key=lambda at: (gains[at], rng.random())))
        unmet -= set(map(frozenset, combinations(group, 2)))
        groups.append(group)
    return groups
