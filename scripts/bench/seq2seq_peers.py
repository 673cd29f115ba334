"""CTranslate2 and faster-whisper, in float32, which is their only unquantized format on a CPU.

The process runs its workload once for each line it reads, and answers with seconds and texts.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from scripts.bench import seq2seq_workloads as workloads
from scripts.bench.peers import converted

Run = Callable[[], list[str]]
_CORES = len(os.sched_getaffinity(0))


def _convert(name: str) -> Path:
    options = f"--model={workloads.MODELS[name]}", "--copy_files", "tokenizer.json", "--output_dir"
    return converted(f"ctranslate2-{name}", "ct2-transformers-converter", *options)


def load_translator() -> list[Run]:
    """One batch on all the cores, and a batch for each core."""
    import ctranslate2
    from tokenizers import Tokenizer

    folder, prompts = _convert("translate"), workloads.translation_prompts()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def run_with(workers: int) -> Run:
        threads = {"inter_threads": workers, "intra_threads": _CORES // workers}
        translator = ctranslate2.Translator(str(folder), compute_type="float32", **threads)

        def run() -> list[str]:
            results = translator.translate_batch(
                [each.tokens for each in tokenizer.encode_batch(prompts)],
                max_batch_size=-(-len(prompts) // workers),
                beam_size=workloads.BEAM_WIDTHS["translate"],
                length_penalty=1,
                max_decoding_length=workloads.MOST_TOKENS,
            )
            return [tokenizer.decoder.decode(each.hypotheses[0]) for each in results]

        return run

    return [run_with(1), run_with(_CORES)]


def load_transcriber() -> list[Run]:
    """Likewise."""
    import numpy as np
    from faster_whisper import BatchedInferencePipeline, WhisperModel, decode_audio

    folder = _convert("transcribe")
    clips = [decode_audio(str(path)) for path in sorted(workloads.CLIPS.iterdir())]

    def run_with(workers: int) -> Run:
        threads = {"num_workers": workers, "cpu_threads": _CORES // workers}
        model = WhisperModel(str(folder), "cpu", compute_type="float32", **threads)

        def transcribe(own: list[int]) -> list[str]:
            edges = np.cumsum([0, *(len(clips[each]) / 16000 for each in own)])
            segments, _ = BatchedInferencePipeline(model).transcribe(
                np.concatenate([clips[each] for each in own]),
                language="en",
                beam_size=workloads.BEAM_WIDTHS["transcribe"],
                clip_timestamps=[{"start": a, "end": b} for a, b in pairwise(edges)],
                batch_size=len(own),
                max_new_tokens=workloads.MOST_TOKENS,
            )
            return [each.text.strip() for each in segments]

        def run() -> list[str]:
            shares = [each for each in np.array_split(range(len(clips)), workers) if len(each)]
            with ThreadPoolExecutor(workers) as pool:
                return [text for texts in pool.map(transcribe, shares) for text in texts]

        return run

    return [run_with(1), run_with(_CORES)]


def main() -> None:
    # Only the converters need torch.
    sys.modules["torch"] = sys.modules["transformers"] = None
    runs = {"translate": load_translator, "transcribe": load_transcriber}[sys.argv[1]]()
    timed = [(min(_time(run)[0] for _ in range(2)), index) for index, run in enumerate(runs)]
    print("ready", flush=True)
    for _ in sys.stdin:
        print(json.dumps(_time(runs[min(timed)[1]])), flush=True)


def _time(run: Run) -> tuple[float, list[str]]:
    start = time.perf_counter()
    texts = run()
    return time.perf_counter() - start, texts


if __name__ == "__main__":
    main()
