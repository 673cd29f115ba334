"""Sources of draft tokens.

Checking them needs no code of its own: a step computes the logits after each draft, and the
ordinary sampler is run on them in turn for as long as it picks what the draft guessed.
"""
