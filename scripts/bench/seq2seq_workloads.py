"""What "translate" and "transcribe" are given. Importing this needs only the standard library."""

import itertools
import random
import subprocess
from pathlib import Path

from scripts.bench.harness import RESULTS

MODELS = {"translate": "google-t5/t5-small", "transcribe": "openai/whisper-base"}
BEAM_WIDTHS = {"translate": 4, "transcribe": 5}
MOST_TOKENS = 200
CLIPS = RESULTS / "clips"

_OPENINGS = (
    "The new library opens in the spring",
    "Our neighbours moved to the coast last year",
    "The committee will meet again on Friday",
    "Prices have risen in most large cities",
    "My sister teaches history at a small school",
    "The train to the airport was late this morning",
    "Farmers in the north expect a good harvest",
    "The museum has bought three old paintings",
)
_MIDDLES = (
    "but nobody knows what happens next",
    "and many people are happy about it",
    "although the weather has been very bad for weeks",
    "according to a report that the newspaper published yesterday",
)
_ENDINGS = (
    "",
    ", so we should talk about it tomorrow",
    ", and the mayor has promised to answer all questions by summer",
)


def sentences() -> list[str]:
    """32, of 15 to 40 tokens."""
    choose, pairs = random.Random(0).choice, itertools.product(_OPENINGS, _MIDDLES)
    return [f"{opening}, {middle}{choose(_ENDINGS)}." for opening, middle in pairs]


def translation_prompts() -> list[str]:
    return [f"translate English to German: {each}" for each in sentences()]


def speak_clips() -> list[Path]:
    """8 files of about 20 s."""
    CLIPS.mkdir(parents=True, exist_ok=True)
    texts, paths = sentences(), [CLIPS / f"{index}.wav" for index in range(8)]
    for index, path in enumerate(paths):
        text = " ".join(texts[(4 * index + 9 * each) % len(texts)] for each in range(3))
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "160", "-w", path, text], check=True)
    return paths
