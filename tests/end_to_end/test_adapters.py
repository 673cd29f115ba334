"""LoRA adapters and prompt tables on the real server, beside peft and `inputs_embeds`."""

from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support.adapters import ROOM_FOR_TWO_ADAPTERS, adapted_oracle, wire_tensors
from tests.support.docs import examples
from tests.support.paged import embeddings_of, load_oracle, random_sequences, random_table
from tests.support.tokenizers import VOCAB_SIZE
from tests.support.wire import ENTRY_POINTS, EntryPoint, TritonError

PROMPT = "The capital of France is"
NEW_TOKENS = 8
DEFAULTS = {
    "max_tokens": NEW_TOKENS,
    "end_id": -1,
    "exclude_input_in_output": True,
    "return_log_probs": True,
    "return_perf_metrics": True,
}

new_task_id = count(100).__next__


@pytest.fixture(scope="module")
def served(tiny_server, tiny_model, tiny_adapters):
    """The server has the adapters "pirate" and "poet". "sent" is known only to the tests."""
    model = tiny_model[0]
    oracles = {"": load_oracle(model), "sent": adapted_oracle(model, seed=3), **tiny_adapters[0]}
    return SimpleNamespace(
        server=tiny_server, model=model, oracles=oracles, tensors=wire_tensors(oracles["sent"])
    )


@pytest.fixture
def core(served):
    return EntryPoint(served.server, "tensorrt_llm", served.model, **DEFAULTS)


@pytest.fixture(params=ENTRY_POINTS)
def entry(request, served):
    return EntryPoint(served.server, request.param, served.model, **DEFAULTS)


def ask_ids(core, tokens, **fields):
    return core.ask(input_ids=[tokens], input_lengths=[[len(tokens)]], **DEFAULTS | fields)


def assert_equals(answer, oracle, tokens, table=None, beam_width=1):
    """The ids, and the log-probability of each sequence."""
    embeddings = embeddings_of(oracle, tokens, random_table(0) if table is None else table)
    expected = oracle.generate(
        inputs_embeds=embeddings,
        attention_mask=torch.ones(1, len(tokens), dtype=torch.long),
        max_new_tokens=NEW_TOKENS,
        eos_token_id=None,
        num_beams=beam_width,
        num_return_sequences=beam_width,
        return_dict_in_generate=True,
        output_scores=True,
        **{"length_penalty": 0.0} if beam_width > 1 else {},
    )
    assert answer.ids == expected.sequences.tolist()
    if beam_width > 1:
        scores = expected.sequences_scores
    else:
        scores = torch.cat(expected.scores).log_softmax(1).amax(1).sum()[None]
    np.testing.assert_allclose(answer["cum_log_probs"], scores, atol=1e-3)


@pytest.mark.parametrize("beam_width", [1, 3])
def test_a_named_adapter_equals_peft(served, entry, beam_width):
    texts = set()
    for name in ("pirate", "poet", ""):
        answer = entry.ask(PROMPT, lora_name=name or None, beam_width=beam_width)
        tokens = entry.tokenizer.encode(PROMPT)
        assert_equals(answer, served.oracles[name], tokens, beam_width=beam_width)
        texts.add(str(answer.ids))
    assert len(texts) == 3


def test_an_adapter_is_sent_once_and_then_used_by_its_id(served, entry):
    task_id, tokens = new_task_id(), entry.tokenizer.encode(PROMPT)
    first = entry.ask(PROMPT, lora_task_id=task_id, **served.tensors)
    assert_equals(first, served.oracles["sent"], tokens)
    later = entry.ask(PROMPT, lora_task_id=task_id, beam_width=2)
    assert_equals(later, served.oracles["sent"], tokens, beam_width=2)


def test_the_least_recently_used_id_is_evicted_and_can_be_sent_again(served, core):
    kept, evicted, newest = (new_task_id() for _ in range(3))
    expected = core.ask(PROMPT, lora_task_id=kept, **served.tensors).ids
    core.ask(PROMPT, lora_task_id=evicted, **served.tensors)
    core.ask(PROMPT, lora_task_id=kept)
    core.ask(PROMPT, lora_task_id=newest, **served.tensors)
    with pytest.raises(TritonError, match=f"INVALID_ARG.*lora_task_id {evicted} .*evicted"):
        core.ask(PROMPT, lora_task_id=evicted)
    assert core.ask(PROMPT, lora_task_id=kept).ids == expected
    assert core.ask(PROMPT, lora_task_id=evicted, **served.tensors).ids == expected


def one_row(width, config, value=0.1):
    return {"lora_task_id": 1, "lora_weights": np.full((1, width), value), "lora_config": [config]}


def test_what_does_not_fit_is_refused_by_name_and_costs_nothing(entry):
    expected = entry.ask(PROMPT, lora_name="pirate").ids
    for fields, cause in (
        ({"lora_name": "parrot"}, "lora_name is 'parrot', but must be one of .*pirate, poet"),
        ({"lora_task_id": 404}, "lora_task_id 404 is not in the cache"),
        ({"lora_name": "pirate", "lora_task_id": 1}, "not both"),
        ({**one_row(256, [1, 0, 2]), "lora_task_id": None}, "all of lora_task_id"),
        (one_row(256, [1, 7, 2]), r"lora_config is \[1, 7, 2\]"),
        (one_row(100, [1, 0, 2]), "lora_weights must hold 256 values"),
        (one_row(256 + 64, [1, 0, 2]), "DoRA"),
        (one_row(256, [1, 0, 2], np.nan), "lora_weights.*finite"),
        (one_row(128 * 400, [1, 0, 400]), f"lora_cache_bytes is {ROOM_FOR_TWO_ADAPTERS}"),
        ({"prompt_embedding_table": np.ones((2, 63))}, "prompt_embedding_table is 63"),
        ({"prompt_embedding_table": np.full((2, 64), np.inf)}, "prompt_embedding_table.*finite"),
        ({"prompt_embedding_table": np.ones((2, 64)), "prompt_vocab_size": 3}, "from 1 to 2"),
    ):
        with pytest.raises(TritonError, match=f"INVALID_ARG.*{cause}"):
            entry.ask(PROMPT, **fields)
    assert entry.ask(PROMPT, lora_name="pirate").ids == expected


@torch.inference_mode()
def test_adapters_and_the_base_model_share_steps(served, core):
    names, tokens = ["pirate", "", "poet", "pirate"], core.tokenizer.encode(PROMPT)
    answer = core.ask([PROMPT] * 4, lora_name=[[name] for name in names], max_tokens=200)
    starts, ends = (
        [response[name].item() for response in answer.responses]
        for name in ("first_token_time_ns", "last_token_time_ns")
    )
    assert max(starts) < min(ends)
    for name, ids in zip(names, answer.ids, strict=True):
        logits = served.oracles[name](input_ids=torch.tensor([tokens + ids])).logits[0]
        assert ids == logits[len(tokens) - 1 : -1].argmax(1).tolist()


def test_the_prefix_cache_keeps_adapters_and_tables_apart(served, core):
    """Each is asked twice: it finds no other's blocks, and then its own."""
    (tokens,) = random_sequences(VOCAB_SIZE, [40], seed=7)
    virtual, task_id = [VOCAB_SIZE, VOCAB_SIZE + 1, *tokens], new_task_id()
    changed_oracle = adapted_oracle(served.model, seed=4)
    tables = [{"prompt_embedding_table": random_table(2, seed)} for seed in (1, 2)]
    for oracle, prompt, fields in (
        (served.oracles[""], tokens, {}),
        (served.oracles["pirate"], tokens, {"lora_name": "pirate"}),
        (served.oracles["poet"], tokens, {"lora_name": "poet"}),
        (served.oracles["sent"], tokens, {"lora_task_id": task_id, **served.tensors}),
        (changed_oracle, tokens, {"lora_task_id": task_id, **wire_tensors(changed_oracle)}),
        (served.oracles[""], virtual, tables[0]),
        (served.oracles[""], virtual, tables[1]),
        (served.oracles["pirate"], virtual, {"lora_name": "pirate", **tables[1]}),
    ):
        for reused_blocks in (0, 2):
            answer = ask_ids(core, prompt, **fields)
            assert answer["kv_cache_reused_blocks"].item() == reused_blocks, list(fields)
            assert_equals(answer, oracle, prompt, fields.get("prompt_embedding_table"))


@pytest.mark.parametrize("beam_width", [1, 4])
def test_a_prompt_table_equals_inputs_embeds(served, core, beam_width):
    table = random_table(6)
    tokens = [VOCAB_SIZE + 3, 17, VOCAB_SIZE, VOCAB_SIZE + 3, 250, VOCAB_SIZE + 4]
    fields = {"prompt_embedding_table": table, "prompt_vocab_size": 5, "beam_width": beam_width}
    assert_equals(ask_ids(core, tokens, **fields), served.oracles[""], tokens, table, beam_width)


def test_an_id_past_the_table_is_refused(core):
    for fields in ({}, {"prompt_embedding_table": random_table(6), "prompt_vocab_size": 5}):
        with pytest.raises(TritonError, match=f"INVALID_ARG.*input_ids.*{VOCAB_SIZE + 5}"):
            ask_ids(core, [1, VOCAB_SIZE + 5], **fields)


def test_virtual_ids_pass_through_penalties_drafts_and_the_echoed_prompt(core):
    tokens = [VOCAB_SIZE, VOCAB_SIZE + 1, 5, 6] * 3
    fields = {"prompt_embedding_table": random_table(2), "repetition_penalty": 1.2}
    plain = ask_ids(core, tokens, no_repeat_ngram_size=2, **fields)
    fields |= {"num_draft_tokens": 3, "exclude_input_in_output": False}
    assert ask_ids(core, tokens, no_repeat_ngram_size=2, **fields).ids == [tokens + plain.ids[0]]


def test_the_examples_of_the_lora_page(served, tmp_path, monkeypatch):
    """The files are as upstream's converter writes them: a batch axis, and a column for DoRA."""
    monkeypatch.chdir(tmp_path)
    np.save("model.lora_weights.npy", served.tensors["lora_weights"][None].astype(np.float16))
    np.save("model.lora_config.npy", np.pad(served.tensors["lora_config"], [(0, 0), (0, 1)])[None])
    names = {}
    for tested_in, _, code in examples("docs/lora.md"):
        if tested_in.endswith("test_adapters.py"):
            exec(code.replace("localhost:8001", served.server.grpc_url), names)
    assert names["first"].token_ids == names["later"].token_ids != names["named"].token_ids
