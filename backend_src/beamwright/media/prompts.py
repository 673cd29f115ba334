"""Puts images into prompts: token ids from the vocabulary's size up, and the table they index."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from beamwright.errors import InvalidRequestError
from beamwright.lru import LruCache
from beamwright.media.images import SentImage
from beamwright.media.limits import MAX_TABLE_BYTES
from beamwright.media.vision import PreparedImage, VisionModel

_CACHE_BYTES = 256 * 2**20


@dataclass(frozen=True, eq=False)
class Prompt:
    token_ids: np.ndarray
    """With one image token for each image."""
    images: Sequence[SentImage]


@dataclass(frozen=True, eq=False)
class _EmbeddedImage:
    token_ids: np.ndarray
    rows: np.ndarray


class PromptEncoder:
    """Any thread may call it, but only one at a time may `encode` prompts that have images."""

    def __init__(self, vision: VisionModel, cache_bytes: int = _CACHE_BYTES) -> None:
        self._vision = vision
        # A chat sends its images again with every turn.
        self._recent: LruCache[bytes, _EmbeddedImage] = LruCache(cache_bytes)

    def place(self, token_ids: np.ndarray, images: Sequence[SentImage]) -> Prompt:
        """A prompt that marks no place gets its images first, as in TensorRT-LLM."""
        vision = self._vision
        num_marks = np.count_nonzero(token_ids == vision.image_token_id)
        if images and not num_marks:
            start = int(token_ids[:1].tolist() == [vision.bos_token_id])
            token_ids = np.insert(token_ids, start, [vision.image_token_id] * len(images))
        elif num_marks != len(images):
            raise InvalidRequestError(
                f"The prompt has {num_marks} of {vision.image_token}, but image_url_input or "
                f"image_bytes_input has {len(images)} images. Give one image for each."
            )
        return Prompt(token_ids, images)

    def encode(
        self, prompts: Sequence[Prompt], check: Callable[[], None] = lambda: None
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """Each prompt's token ids, and their tables as `[prompts, most rows, hidden_size]`.

        `check` runs before the work on each image, and may raise to end it.
        """
        # Every refusal comes before the tower, which is most of the cost.
        images: dict[bytes, PreparedImage | _EmbeddedImage] = {}
        digests = [[image.digest() for image in prompt.images] for prompt in prompts]
        expanded = [
            self._expand(prompt, keys, images, check)
            for prompt, keys in zip(prompts, digests, strict=True)
        ]
        places = [np.flatnonzero(ids == self._vision.image_token_id) for ids in expanded]
        table = self._new_table(len(prompts), max(map(len, places)))
        rows = {}
        for digest, image in images.items():
            check()
            rows[digest] = self._embed(digest, image)
        for index, (token_ids, place) in enumerate(zip(expanded, places, strict=True)):
            if digests[index]:
                token_ids[place] = self._vision.vocab_size + np.arange(len(place))
                table[index, : len(place)] = np.concatenate([rows[key] for key in digests[index]])
        return expanded, table

    def _expand(
        self,
        prompt: Prompt,
        digests: Sequence[bytes],
        images: dict[bytes, PreparedImage | _EmbeddedImage],
        check: Callable[[], None],
    ) -> np.ndarray:
        """Adds the prompt's images to `images`."""
        vision, length = self._vision, len(prompt.token_ids)
        marks = np.flatnonzero(prompt.token_ids == vision.image_token_id)
        first, *texts = np.split(prompt.token_ids, marks)
        pieces = [first]
        for image, digest, text in zip(prompt.images, digests, texts, strict=True):
            if digest not in images:
                check()
                images[digest] = self._recent.get(digest) or vision.prepare(image.decode())
            pieces += [images[digest].token_ids, text[1:]]
            length += len(images[digest].token_ids) - 1
            if vision.max_seq_len and length >= vision.max_seq_len:
                raise InvalidRequestError(
                    f"{image.name} takes {len(images[digest].token_ids)} tokens and brings the "
                    f"prompt to {length}, but max_seq_len is {vision.max_seq_len}, and that must "
                    "leave room for a new token."
                )
        return np.concatenate(pieces)

    def _new_table(self, num_prompts: int, num_rows: int) -> np.ndarray:
        if (size := num_prompts * num_rows * self._vision.hidden_size * 4) > MAX_TABLE_BYTES:
            raise InvalidRequestError(
                f"The images' embeddings would take {size} bytes, but the limit is "
                f"{MAX_TABLE_BYTES}. Send fewer images or rows in one request."
            )
        return np.zeros((num_prompts, num_rows, self._vision.hidden_size), np.float32)

    def _embed(self, digest: bytes, image: PreparedImage | _EmbeddedImage) -> np.ndarray:
        if isinstance(image, PreparedImage):
            image = _EmbeddedImage(image.token_ids, self._vision.embed(image))
        self._recent.put(digest, image, image.rows.nbytes)
        return image.rows
