"""Bounds on guides. docs/guided-decoding.md lists them. Seconds are processor time."""

MAX_GUIDE_BYTES = 2**20
MAX_JSON_DEPTH = 128
"""Nested objects and arrays in a guide. A level of a schema takes two."""
MAX_COMPILE_SECONDS = 10.0
MAX_COMPILE_BYTES = 2**30
MAX_WAITING_GUIDES = 1024
"""Different guides that are compiling, or waiting to."""
MAX_CACHE_BYTES = 256 * 2**20
MAX_MASK_SECONDS = 0.3
"""Time for all of one request's masks in one step. The whole batch waits for them."""
HANDOVER_SECONDS = 0.025
"""When xgrammar needs longer than this for a step's masks, the automaton takes over."""
MAX_WHITESPACE = 2
"""Characters between two parts of a JSON value."""
