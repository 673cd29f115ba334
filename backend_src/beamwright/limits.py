"""Bounds on one request, each well above real use. docs/limits.md lists them."""

MAX_PROMPT_BYTES = 4 * 2**20
MAX_WORDS = 1024
"""Entries in one list of stop words, bad words, biased words or stop tokens."""
MAX_WORD_LENGTH = 1024
"""Characters, or tokens, in one such entry or in the reasoning trigger."""
MAX_CHOICE_BYTES = 8 * 2**20
MAX_ITEM_TOKENS = 4096
"""The tokens in one item of a choice or a catalogue."""
MAX_CATALOG_TOKENS = 2**30
MAX_EXCLUDED_CHOICES = 2**18
MAX_TOP_LOG_PROBS = 20
MAX_DRAFT_TOKENS = 64
MAX_EXTRA_LOGIT_ROWS = 512
"""Rows of logits that a step may hold for drafts and for prompts' scores."""
MAX_BEAM_WIDTH_STEPS = 4096
MAX_LENGTH_PENALTY = 32.0
"""The limit in either direction. Beyond it, length to this power overflows a score."""
MAX_LOGITS_BYTES = 512 * 2**20
"""Logits and prompt log-probabilities that one request may ask for, over all its rows."""
