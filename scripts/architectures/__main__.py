"""Builds each architecture small and random, and writes how it is served into docs/models.md."""

import argparse
import io
import json
import logging
import re
import sys
import traceback
import warnings
from collections import Counter, defaultdict
from contextlib import redirect_stdout
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from transformers import AutoConfig
from transformers.models.auto import modeling_auto

from beamwright.models.support import auto_class_for, one_line
from scripts.architectures.comparison import Verdict, compare, run_transformers
from scripts.bench.harness import ROOT
from tests.support.seq2seq import small_config
from tests.support.shrunken import published_config, save_random_model, shrunken_config

PAGE = ROOT / "docs" / "models.md"
_SECTION = re.compile(r"(?<=<!-- architectures -->\n).*?(?=<!-- end -->)", re.DOTALL)
_MOST_WEIGHTS = 800_000_000
_OUT_OF_SCOPE = {
    "It writes audio": ("musicgen", "musicgen_melody"),
    "It reads audio: see [Speech](speech.md)": ("whisper",),
    "It reads audio, and is refused": (
        *("audioflamingo3", "glmasr", "granite_speech", "granite_speech_plus", "musicflamingo"),
        *("nemo_speechlm", "omniasr", "qwen2_audio", "qwen3_asr", "vibevoice_asr", "voxtral"),
        "voxtral_realtime",
    ),
    "It only drafts for another model": ("gemma4_assistant", "gemma4_unified_assistant"),
}
_VISION_LANGUAGE = ("glm4v", "glm5_next", "lfm2_vl", "llava", "mistral3", "qwen2_5_vl", "qwen3_vl")
"""Some that transformers does not list as text models too."""
_SEQ2SEQ = modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
_EQUAL = ("fused", "paged", "fallback")


def judge(architecture: str, is_verbose: bool, ranks: int) -> Verdict:
    for reason, members in _OUT_OF_SCOPE.items():
        if architecture in members:
            return Verdict("not a text model", reason)
    failure = "unbuilt"
    with TemporaryDirectory() as folder:
        try:
            if architecture.endswith(".json"):
                config = published_config(json.loads(Path(architecture).read_bytes()))
            elif architecture in _SEQ2SEQ and AutoConfig.for_model(architecture).is_encoder_decoder:
                config = small_config(architecture)
            else:
                config = shrunken_config(architecture)
            with torch.device("meta"):
                count = auto_class_for(config).from_config(config).num_parameters()
            if count > _MOST_WEIGHTS:
                raise ValueError(f"it still has {count:,} weights")
            expected = run_transformers(save_random_model(folder, config))
            failure = "wrong"
            return compare(folder, expected, ranks)
        except Exception as error:
            if is_verbose:
                traceback.print_exc(limit=-3)
            return Verdict(failure, one_line(error).partition(". ")[0])


def table(verdicts: dict[str, Verdict]) -> str:
    members = defaultdict(list)
    for architecture, verdict in verdicts.items():
        members[verdict].append(f"`{architecture}`")
    order = sorted(members, key=lambda each: ((*_EQUAL, each.path).index(each.path), each))
    rows = [f"| {each.path} | {each.reason} | {', '.join(members[each])} |" for each in order]
    return "\n".join(["| Path | Why | `model_type` |", "|---|---|---|", *rows])


def summary(verdicts: dict[str, Verdict]) -> str:
    counts = Counter(verdict.path for verdict in verdicts.values())
    total = len(verdicts) - counts["not a text model"]
    equal = sum(counts[path] for path in _EQUAL)
    parts = ", ".join(f"{counts[path]} {path}" for path in _EQUAL)
    return (
        f"Of the {total} text architectures tried with transformers "
        f"{transformers.__version__}, {equal} ({equal / total:.1%}) equal it:\n"
        f"{parts}. {counts['wrong']} are wrong."
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.architectures", description=__doc__)
    parser.add_argument("names", nargs="*", help="only these model types or config.json files")
    parser.add_argument("--ranks", type=int, default=1, help="with several, no page is written")
    names, ranks = attrgetter("names", "ranks")(parser.parse_args())
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    verdicts = {}
    for name in names or sorted(
        {*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *_SEQ2SEQ, *_VISION_LANGUAGE}
    ):
        with redirect_stdout(io.StringIO()):
            verdicts[name] = judge(name, is_verbose=0 < len(names) < 20, ranks=ranks)
        print(name, *verdicts[name], flush=True)
    print(summary(verdicts))
    if not names and ranks == 1:
        section = f"{summary(verdicts)}\n\n{table(verdicts)}\n"
        PAGE.write_text(_SECTION.sub(lambda _: section, PAGE.read_text()))
    sys.exit(any(verdict.path == "wrong" for verdict in verdicts.values()))


if __name__ == "__main__":
    main()
