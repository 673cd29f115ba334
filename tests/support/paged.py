"""Drives a `ModelRunner` as a worker does, over scattered blocks, beside transformers."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from beamwright.engine_config import BLOCK_SIZE, EngineConfig
from beamwright.kernels.transfers import upload
from beamwright.sampling_config import SamplingConfig
from beamwright.worker.checks.trial_steps import trial_step
from beamwright.worker.spans import Span
from beamwright.worker.startup.loading import load_runners


def load_runner(model, **settings):
    defaults = {"dtype": "float32", "device": "cpu", "kernels": "reference", "kv_cache_tokens": 512}
    return load_runners(EngineConfig(model=str(model), **{**defaults, **settings}))[0]


def load_oracle(model, dtype=torch.float32, loader=AutoModelForCausalLM):
    return loader.from_pretrained(model, dtype=dtype, attn_implementation="eager").eval()


@torch.inference_mode()
def oracle_logits(oracle, tokens):
    return oracle(input_ids=torch.tensor([tokens])).logits[0].float()


def random_sequences(vocab_size, lengths=(61, 5, 33), seed=0):
    generator = np.random.default_rng(seed)
    return [generator.integers(vocab_size, size=length).tolist() for length in lengths]


def random_table(rows, seed=0):
    """A prompt table for a tiny model, exact in float16, the type that the wire carries."""
    return np.random.default_rng(seed).normal(0, 0.4, (rows, 64)).astype(np.float16)


@torch.no_grad()
def embeddings_of(oracle, tokens, table):
    """`inputs_embeds` for a prompt whose ids past the vocabulary are rows of `table`."""
    embedding = oracle.get_input_embeddings()
    every_row = [embedding(torch.arange(len(embedding.weight))), torch.from_numpy(table).float()]
    return torch.cat(every_row)[tokens][None]


def conditioning(runner, **fields):
    return runner.conditioning_for(SamplingConfig(max_tokens=1, **fields))


def step_for(runner, spans):
    """Each span is (tokens, first position to compute, end position, columns, conditioning).

    A column stands for a block in each table, and a span's first is also its state's slot. The
    block tables are wider than needed and the context's bound is loose, as a worker's may be.
    """
    num_tables, width = len(runner.spec.tables), max(len(span[3]) for span in spans) + 2
    trials, adapter_ids, given, is_long = [], [], [], []

    def on_device(values, dtype=np.int64):
        return upload(values, dtype, runner.device)

    for tokens, start, stop, columns, own in spans:
        padded = np.append(columns, [num_columns(runner) - 1] * (width - len(columns)))
        blocks = padded * num_tables + np.arange(num_tables)[:, None]
        trials.append(Span(np.array(tokens[start:stop]), start, blocks, columns[0]))
        rows = trials[-1].token_ids - runner.vocab_size
        if (rows >= 0).any():
            embeddings = on_device(own.table[rows[rows >= 0]], np.float32)
            given.append((on_device(len(adapter_ids) + np.flatnonzero(rows >= 0)), embeddings))
        adapter_ids += [own.adapter.id if own and own.adapter else 0] * (stop - start)
        is_long += [len(tokens) > runner.model.short_rope_until] * (stop - start)
    step = trial_step(trials, runner.device)
    for batch in step.attention:
        batch.max_context_length = width * BLOCK_SIZE
    step.given_embeddings = given
    step.adapter_ids = on_device(adapter_ids, np.int32) if any(adapter_ids) else None
    step.has_long_rope = on_device(is_long, np.bool_) if runner.model.short_rope_until else None
    return step


def num_columns(runner):
    return runner.spec.num_blocks // len(runner.spec.tables)


def paged_logits(runner, sequences, conditionings=None, seed=0, chunks=(1, 1, 7, 20)):
    """Every position's logits, with the sequences packed together and cut into random chunks."""
    generator = np.random.default_rng(seed)
    free = generator.permutation(num_columns(runner)).tolist()
    blocks = [[free.pop() for _ in range(0, len(tokens), BLOCK_SIZE)] for tokens in sequences]
    conditionings = conditionings or [None] * len(sequences)
    rows = [[] for _ in sequences]
    while running := [i for i, tokens in enumerate(sequences) if len(rows[i]) < len(tokens)]:
        spans = []
        for i in running:
            stop = min(len(rows[i]) + int(generator.choice(chunks)), len(sequences[i]))
            spans.append((sequences[i], len(rows[i]), stop, blocks[i], conditionings[i]))
        logits = runner.forward(step_for(runner, spans)).clone()
        for i, part in zip(running, logits.split([s[2] - s[1] for s in spans]), strict=True):
            rows[i] += part
    return [torch.stack(sequence_rows) for sequence_rows in rows]


def assert_equals_oracle(runner, oracle, lengths=(61, 5, 33), seed=0):
    sequences = random_sequences(runner.vocab_size, lengths, seed)
    for tokens, logits in zip(sequences, paged_logits(runner, sequences, seed=seed), strict=True):
        assert_close(logits, oracle_logits(oracle, tokens))


def assert_close(logits, expected):
    torch.testing.assert_close(logits, expected, atol=3e-4, rtol=1e-4)


def distance_from(exact, logits):
    return (logits.log_softmax(-1) - exact.log_softmax(-1)).abs().mean().item()
