"""Bounds on images and audio, well above real use. docs/pipelines.md and speech.md list them."""

MAX_IMAGES = 32
MAX_URL_BYTES = 64 * 2**20
"""All of one request's `data:` URLs together."""
MAX_IMAGE_PIXELS = 80_000_000
"""Below the size at which Pillow suspects a decompression bomb."""
MAX_REQUEST_PIXELS = 400_000_000
MAX_ASPECT_RATIO = 200
"""Some processors scale the short side up to the model's size, and the long side with it."""
MAX_WAITING_BYTES = 4 * 2**30
"""The images of all requests that wait for the vision tower, as they were sent."""
MAX_TABLE_BYTES = 512 * 2**20
"""Embeddings of a whole batch, whose rows are padded to the longest."""

MAX_AUDIO_SECONDS = 2 * 3600
"""Counted while a file is decoded, whatever its header says."""
