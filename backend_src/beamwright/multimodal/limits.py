"""Bounds on one request's images, each well above real use. docs/multimodal.md lists them."""

MAX_IMAGES = 32
MAX_URL_BYTES = 64 * 2**20
"""Of all its `data:` URLs together."""
MAX_IMAGE_PIXELS = 80_000_000
"""Below the size at which Pillow suspects a decompression bomb."""
MAX_REQUEST_PIXELS = 400_000_000
MAX_ASPECT_RATIO = 200
"""Some processors scale the short side up to the model's size, and the long side with it."""
MAX_TABLE_BYTES = 512 * 2**20
"""Embeddings of a whole batch, whose rows are padded to the longest."""
