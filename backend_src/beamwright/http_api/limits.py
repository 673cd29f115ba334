"""Bounds on one HTTP request, each well above real use. docs/openai.md lists them."""

MAX_BODY_BYTES = 16 * 2**20
MAX_BODY_BYTES_WITH_IMAGES = 80 * 2**20
"""The limit for a chat on a server that takes images."""
MAX_ADAPTER_BODY_BYTES = 2**16
STALL_SECONDS = 120
"""A caller who reads nothing for this long loses the connection, and what waited for it."""
MAX_CHOICES = 4096
"""Prompts times the sequences drawn for each."""
MAX_MESSAGES = 8192
"""Also the most content parts, or tool calls, in one message."""
MAX_TOOLS = 256
MAX_ESCAPED_TOKENS = 4096
"""Control tokens spelt out in a chat's own text. Each is tokenized apart."""
MAX_LOGITS = 2**21
"""Logits and prompt log-probabilities in one reply, over all its choices."""
PROMPTS_AT_ONCE = 64
"""How many of one request's prompts go to Triton at a time, so that a long list cannot
fill the queue.
"""
MAX_STORED_RESPONSES = 4096
MAX_STORED_BYTES = 128 * 2**20
"""The stored responses' JSON, each counted with all the history before it."""
MAX_AUDIO_BYTES = 512 * 2**20
"""One upload. It is kept on disk until it is decoded."""
MAX_OPEN_AUDIO_SECONDS = 16 * 3600
"""The audio of all open requests together. An hour takes 115 MB."""
