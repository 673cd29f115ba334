"""Each kind of cache on a GPU, or on a simulated one: its steps replay, experts and all."""

import pytest

from beamwright import LLM
from tests.support.cache_kinds import KINDS, SOME_KINDS, save_model_of_kind
from tests.support.engines import assert_matches_oracle, run_together
from tests.support.marks import extended
from tests.support.oracle import Oracle
from tests.support.paged import random_sequences
from tests.support.seq2seq import save_seq2seq

SMALL = {"dtype": "float32", "kv_cache_tokens": 256, "max_seq_len": 64, "max_batch_size": 4}


@pytest.mark.parametrize("kind", [*SOME_KINDS, "t5", extended("bart")])
def test_a_sequence_beside_beams_equals_transformers(card, tmp_path, kind):
    save = save_model_of_kind if kind in KINDS else save_seq2seq
    model, (long, short) = save(tmp_path, kind), random_sequences(380, (46, 3))
    requests = [(long, {"max_tokens": 5}), (short, {"max_tokens": 3, "beam_width": 2})]
    with LLM(model, device=card, max_num_tokens=32, **SMALL) as llm:
        scored = [(prompt, {**own, "return_log_probs": True}) for prompt, own in requests]
        outputs = run_together(llm.engine, scored)
        has_graphs = llm.engine.control(lambda batch: bool(batch.runner.graphs)).result()
    assert has_graphs == (kind not in ("sparse", "fallback"))
    oracle = Oracle(model, remembers=kind in KINDS)
    for output, (prompt, fields) in zip(outputs, requests, strict=True):
        assert_matches_oracle(output, oracle.generate(prompt, **fields))
