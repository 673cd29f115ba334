"""Tiny vision-language checkpoints with their processors, images for them, and their oracle."""

import base64
import io

import numpy as np
import torch
from PIL import Image
from transformers import (
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    CLIPImageProcessorPil,
    Idefics3ImageProcessorPil,
    Idefics3Processor,
    LlavaProcessor,
)

from tests.support.tiny_models import save_tiny_model
from tests.support.tokenizers import VOCAB_SIZE, save_byte_level_tokenizer

_TILE_TOKENS = ["<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% for part in message.content %}{{ part.text or '<image>' }}{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_tiny_vision_model(folder, architecture):
    """A LLaVA's image takes 16 tokens. The others cut theirs into up to 4 tiles."""
    tokens = [*([] if architecture == "llava" else _TILE_TOKENS), "<image>"]
    save_tiny_model(folder, architecture, vocab_size=VOCAB_SIZE + len(tokens))
    tokenizer = AutoTokenizer.from_pretrained(save_byte_level_tokenizer(folder))
    tokenizer.add_tokens(tokens, special_tokens=True)
    if architecture == "llava":
        images = CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
        processor = LlavaProcessor(
            images, tokenizer, 8, "default", _CHAT_TEMPLATE, num_additional_image_tokens=1
        )
    else:
        sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
        processor = Idefics3Processor(Idefics3ImageProcessorPil(**sizes), tokenizer, 4)
    processor.save_pretrained(folder)
    return str(folder)


def noise(seed, width=40, height=24):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def url_of(image, kind="PNG", **options):
    file = image if isinstance(image, bytes) else file_of(image, kind, **options)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file).decode()}"


class VisionOracle:
    def __init__(self, folder):
        self.processor = AutoProcessor.from_pretrained(folder, backend="pil")
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)

    def inputs(self, text, images):
        return self.processor(text=text, images=images or None, return_tensors="pt")

    @torch.inference_mode()
    def generate(self, inputs, max_tokens, **settings):
        """Each sequence's new tokens, which never end early, and transformers' whole result."""
        result = self.model.generate(
            **inputs,
            max_new_tokens=max_tokens,
            eos_token_id=None,
            num_return_sequences=settings.get("num_beams", 1),
            return_dict_in_generate=True,
            output_scores=True,
            **settings,
        )
        return result.sequences[:, inputs["input_ids"].shape[1] :].tolist(), result
