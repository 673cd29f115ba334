"""The engines that Beamwright is compared with, each in a process that imports only its library.

That process reads a workload a line, runs it in-process, and answers with the seconds it took.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from subprocess import PIPE

from scripts.bench.harness import (
    DTYPE,
    HAS_BFLOAT16,
    MODEL,
    RESULTS,
    ROOT,
    peak_bytes,
    random_prompts,
)
from scripts.bench.workloads import Workload

Generate = Callable[[Workload, list[list[int]]], list[int]]
"""Returns how many tokens each request's best sequence gained."""


def load_transformers() -> Generate:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, DTYPE))
    model.generation_config.eos_token_id = None

    def generate(workload: Workload, prompts: list[list[int]]) -> list[int]:
        inputs = torch.tensor(prompts)
        sampling = {"do_sample": True, "top_k": 0} if workload.is_sampled else {}
        outputs = model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=workload.new_tokens,
            num_beams=workload.beam_width,
            **sampling | workload.sampling,
        )
        return [len(output) - workload.prompt_length for output in outputs]

    return generate


def load_openvino(bits: int = 16) -> Generate:
    import numpy as np
    import openvino
    import openvino_genai as genai

    task = "--task=text-generation-with-past", "--weight-format=fp16"
    folder = converted("openvino", "optimum-cli", "export", "openvino", *task, f"--model={MODEL}")
    if bits < 16:
        from scripts.bench.openvino_weights import compressed

        folder = compressed(folder, bits)
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.max_num_batched_tokens = 1, 512
    computed, cached = ("bf16", "bf16") if HAS_BFLOAT16 else ("f32", "f16")
    precision = {"INFERENCE_PRECISION_HINT": computed, "KV_CACHE_PRECISION": cached}
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", precision)
    # Its beam search ends at the end token in spite of `ignore_eos`.
    no_token = json.loads((folder / "config.json").read_text())["vocab_size"]

    def generate(workload: Workload, prompts: list[list[int]]) -> list[int]:
        config = genai.GenerationConfig(
            max_new_tokens=workload.new_tokens,
            min_new_tokens=workload.new_tokens,
            ignore_eos=True,
            eos_token_id=no_token,
            stop_token_ids={no_token},
            num_beams=workload.beam_width,
            do_sample=workload.is_sampled,
            **workload.sampling,
        )
        inputs = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
        results = pipeline.generate(inputs, [config] * len(inputs))
        return [len(result.m_generation_ids[0]) for result in results]

    return generate


def load_ctranslate2() -> Generate:
    # Only its converters need torch, which would otherwise count as its memory.
    sys.modules["torch"] = sys.modules["transformers"] = None
    import ctranslate2

    converter = "ct2-transformers-converter", f"--model={MODEL}", "--output_dir"
    folder = converted("ctranslate2", *converter)
    vocabulary = json.loads((folder / "vocabulary.json").read_text())
    cores = len(os.sched_getaffinity(0))
    generator = ctranslate2.Generator(str(folder), compute_type="float32", intra_threads=cores)

    def generate(workload: Workload, prompts: list[list[int]]) -> list[int]:
        sampling = workload.sampling
        results = generator.generate_batch(
            [[vocabulary[token] for token in prompt] for prompt in prompts],
            include_prompt_in_result=False,
            min_length=workload.new_tokens,
            max_length=workload.new_tokens,
            beam_size=workload.beam_width,
            sampling_topk=0 if sampling else 1,
            sampling_topp=sampling.get("top_p", 1),
            sampling_temperature=sampling.get("temperature", 1),
            repetition_penalty=sampling.get("repetition_penalty", 1),
        )
        return [len(result.sequences_ids[0]) for result in results]

    return generate


LOADERS = {
    "transformers": load_transformers,
    "CTranslate2": load_ctranslate2,
    "OpenVINO GenAI": load_openvino,
}


def converted(name: str, program: str, *arguments: str) -> Path:
    """The model in a peer's own format. The converter takes the folder as its last argument."""
    folder = RESULTS / name
    if not folder.exists():
        RESULTS.mkdir(parents=True, exist_ok=True)
        unfinished = RESULTS / f"{name}.{os.getpid()}"
        command = [Path(sys.executable).with_name(program), *arguments, unfinished]
        subprocess.run(command, check=True, stdout=sys.stderr)
        unfinished.rename(folder)
    return folder


class Peer:
    """Drives this module's process, which sleeps between turns."""

    def __init__(self, python: Path, name: str, bits: int = 16) -> None:
        self.name = name
        command = [python, "-m", "scripts.bench.peers", name, *([str(bits)] if bits < 16 else [])]
        self.process = subprocess.Popen(command, cwd=ROOT, stdin=PIPE, stdout=PIPE, text=True)
        self._read_answer()

    def seconds_for(self, workload: Workload) -> float:
        print(json.dumps(asdict(workload)), file=self.process.stdin, flush=True)
        return float(self._read_answer())

    def peak_bytes(self) -> int:
        return peak_bytes(self.process.pid)

    def close(self) -> None:
        self.process.communicate()

    def _read_answer(self) -> str:
        if not (answer := self.process.stdout.readline()):
            raise RuntimeError(f"{self.name} failed; its own message is above.")
        return answer


def main() -> None:
    generate = LOADERS[sys.argv[1]](*map(int, sys.argv[2:]))
    print("ready", flush=True)
    for line in sys.stdin:
        workload = Workload(**json.loads(line))
        prompts = random_prompts(workload.requests, workload.prompt_length)
        start = time.perf_counter()
        workload.check(generate(workload, prompts))
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main()
