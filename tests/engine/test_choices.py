"""Choices and catalogues, against transformers with a trie and against plain forward passes."""

import random
import threading

import pytest
import torch

from beamwright import InvalidRequestError
from beamwright.constraints.choices import catalogs
from beamwright.models.caches.paged import PagedCache
from beamwright.models.weights.projections import Head
from beamwright.outputs import merge_outputs
from beamwright.scheduling import plan
from tests.support.adapters import adapted_oracle
from tests.support.engines import (
    Submission,
    assert_matches_oracle,
    assert_nothing_held,
    idle_stats,
    paused,
    preempt_at_random,
    run_together,
    tokens_of,
)
from tests.support.guides import guide_fields
from tests.support.marks import extended
from tests.support.oracle import Oracle
from tests.support.server import wait_until
from tests.support.tiny_models import save_tiny_model

PROMPT = [5, 9, 41, 7, 120, 33]
SHOP = guide_fields("catalog", "shop")
ON_THE_HOST = {"stop_words": ["never written"]}
PATHS = pytest.mark.parametrize("path", [{}, ON_THE_HOST], ids=["device", "host"])


def random_items(rng, count, lengths=(1, 5), tokens=range(10, 16)):
    drawn = (tuple(rng.choices(tokens, k=rng.randint(*lengths))) for _ in range(count))
    return list(map(list, dict.fromkeys(drawn)))


def indices_of(output):
    return [sequence.choice_index for sequence in output.sequences]


def ranked_exactly(oracle, items, end_ids, length_penalty=0, renormalized=False):
    """(index, score) of every item, best first."""
    scores = []
    for item in items:
        total, logits = 0, oracle.logits(PROMPT + item)[len(PROMPT) - 1 :]
        for depth, row in enumerate(logits[: len(item) + bool(end_ids)]):
            if renormalized:
                allowed = {o[depth] for o in items if o[:depth] == item[:depth] and o[depth:]}
                allowed = [*allowed, *(end_ids if item[:depth] in items else ())]
                row = row - row[allowed].logsumexp(0)
            else:
                row = row.log_softmax(0)
            total += row[item[depth : depth + 1] or end_ids].max().item()
        scores.append(total / (len(item) + bool(end_ids)) ** length_penalty)
    return sorted(enumerate(scores), key=lambda pair: -pair[1])


def assert_ranks(output, expected):
    """Renormalized, an item ties with the only one that continues it."""
    scores = [sequence.beam_score for sequence in output.sequences]
    assert scores == pytest.approx([score for _, score in expected], abs=2e-4)
    assert dict(zip(indices_of(output), scores, strict=True)) == pytest.approx(
        dict(expected), abs=2e-4
    )


@PATHS
@pytest.mark.parametrize("end_ids", [[0], [], [0, 1, 2]], ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_a_width_of_the_item_count_ranks_all_exactly(
    tiny, tiny_oracle, seed, end_ids, path, results_arrive
):
    items = random_items(random.Random(seed), 24, tokens=range(10, 13))
    fields = {"end_id": -1, "stop_token_ids": end_ids, "length_penalty": seed / 2, **path}
    fields |= {"max_tokens": 5 + bool(end_ids), "return_log_probs": True}
    output = tiny.generate(PROMPT, **guide_fields("choice", items), beam_width=len(items), **fields)
    assert_ranks(output, ranked_exactly(tiny_oracle, items, end_ids, seed / 2))
    assert tokens_of(output) == [items[index] for index in indices_of(output)]
    assert {sequence.finish_reason for sequence in output.sequences} == {"end_id"}
    best = output.sequences[0]
    rows = tiny_oracle.logits(PROMPT + best.token_ids)[len(PROMPT) - 1 : -1].log_softmax(1)
    assert best.log_probs == pytest.approx(rows[range(len(rows)), best.token_ids], abs=1e-4)


@pytest.fixture(scope="module", params=["llama", extended("gemma2")])
def searches(request, tmp_path_factory):
    """A model's folder, a catalogue, requests, and what transformers gives for each."""
    rng, folder = random.Random(1), save_tiny_model(tmp_path_factory.mktemp("model"), request.param)
    items, oracle = random_items(rng, 900, (3, 5), range(10, 22)), Oracle(folder)
    controls = [
        {"repetition_penalty": 1.5},
        {"presence_penalty": 0.7, "logit_bias_ids": [0, 12], "logit_bias_values": [2, 1]},
        {"bad_words_list": [[11], [12, 13]]},
        {"length_penalty": 1, "early_stopping": 0},
        {},
    ]
    requests, expected = [], []
    for turn in range(20):
        prompt = rng.choices(range(1, 200), k=rng.randint(1, 30))
        fields = {"max_tokens": 8, "beam_width": rng.choice([2, 6]), **controls[turn % 5]}
        excluded = rng.sample(range(len(items)), rng.choice([0, 400]))
        left = [items[index] for index in sorted(set(range(len(items))).difference(excluded))]
        guide = SHOP | {"exclude_choices": excluded} | rng.choice([{}, {}, ON_THE_HOST])
        is_guided = turn % 4 < 3
        expected.append(oracle.generate(prompt, items=left if is_guided else None, **fields))
        requests.append(
            (prompt, fields | {"return_log_probs": True} | (guide if is_guided else {}))
        )
    return folder, items, requests, expected


def test_searches_equal_transformers_beside_others_and_under_preemption(
    start_tiny, searches, results_arrive, searches_are
):
    folder, items, requests, expected = searches
    llm = start_tiny(folder, catalogs={"shop": items}, max_batch_size=24, max_num_tokens=32)
    llm.engine.control(lambda batch: preempt_at_random(batch, random.Random(1))).result()
    for output, own in zip(run_together(llm.engine, requests), expected, strict=True):
        # Where beams die, transformers fills their places with copies.
        assert_matches_oracle(output, [(tokens, score) for tokens, score in own if score > -1e8])
        if output.catalog_version:
            assert tokens_of(output) == [items[index] for index in indices_of(output)]
    assert idle_stats(llm.engine).preemptions > 0
    assert_nothing_held(llm.engine)


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_renormalized_scores_read_only_the_catalogues_rows_of_the_head(
    start_tiny, tiny_oracle, quantization, results_arrive
):
    items = random_items(random.Random(0), 20, tokens=range(10, 13))
    llm = start_tiny(
        catalogs={"shop": items}, catalog_scores="renormalized", quantization=quantization
    )
    head = llm.engine.control(lambda batch: batch.runner.network._head).result()
    assert isinstance(head, Head)
    for end_ids in ([], [0, 1]):
        fields = {"end_id": -1, "stop_token_ids": end_ids, "return_log_probs": True, **SHOP}
        fields |= {"max_tokens": 6, "beam_width": len(items)}
        alone = llm.generate(PROMPT, **fields)
        assert [*end_ids, 10, 11, 12] in [rows.tolist() for rows, _ in head._narrow_heads.values()]
        others = [fields, fields | ON_THE_HOST, {"max_tokens": 6, "end_id": -1}]
        beside, on_host, _ = run_together(llm.engine, [(PROMPT, each) for each in others])
        assert beside.sequences == alone.sequences
        assert_ranks(on_host, [(each.choice_index, each.beam_score) for each in alone.sequences])
        assert on_host.sequences[0].log_probs == pytest.approx(
            alone.sequences[0].log_probs, abs=1e-5
        )
        if quantization == "none":
            assert_ranks(alone, ranked_exactly(tiny_oracle, items, end_ids, renormalized=True))
    llm.update_weights({"lm_head.weight": torch.zeros_like(tiny_oracle.model.lm_head.weight)})
    flat = llm.generate(PROMPT, **fields, num_top_log_probs=1)
    assert llm.generate(PROMPT, **fields).sequences[0].beam_score == flat.sequences[0].beam_score


def test_an_adapter_ranks_the_items_as_peft_does(start_tiny, tiny_folder, tmp_path):
    oracle = Oracle(tiny_folder)
    oracle.model = adapted_oracle(tiny_folder)
    oracle.model.save_pretrained(tmp_path)
    items = random_items(random.Random(0), 12)
    llm = start_tiny(loras={"own": str(tmp_path)}, catalogs={"shop": items})
    fields = {"max_tokens": 6, "beam_width": 12, "return_log_probs": True, **SHOP}
    adapted, base = run_together(
        llm.engine, [(PROMPT, fields | {"lora_name": "own"}), (PROMPT, fields)]
    )
    assert_ranks(adapted, ranked_exactly(oracle, items, [0]))
    assert adapted.sequences != base.sequences


@pytest.mark.parametrize("end_id", [None, -1])
@pytest.mark.parametrize("drafts", [0, 3])
def test_draws_and_streams_give_whole_items(tiny, end_id, drafts, results_arrive):
    items = random_items(random.Random(2), 60, tokens=range(1, 4))
    fields = {"max_tokens": 6, "end_id": end_id, "temperature": 50, "seed": 1}
    fields |= {"num_return_sequences": 40, "exclude_choices": range(0, len(items), 2)}
    fields |= {**guide_fields("choice", items), "num_draft_tokens": drafts}
    prompt = [1, 2, 3, 1, 1, 2, 2, 3, 3]
    output = tiny.generate(prompt, **fields)
    assert tokens_of(output) == [items[index] for index in indices_of(output)]
    assert {index % 2 for index in indices_of(output)} == {1} and len({*indices_of(output)}) > 5
    pieces = list(tiny.stream(prompt, **fields | {"num_draft_tokens": 0}))
    assert merge_outputs(pieces).sequences == output.sequences
    assert -1 in indices_of(pieces[0])


@pytest.mark.parametrize("kind", [{}, {"beam_width": 4}, {"beam_width": 4, "end_id": -1}])
@pytest.mark.parametrize("opener", [None, "<think>"])
def test_an_item_follows_the_reasoning(tiny, kind, opener):
    labels = ["yes", "yesterday", "no", "<|im_start|>"]
    fields = {"guidance_start_text": "</think>", "max_reasoning_tokens": 3, "max_tokens": 30}
    fields |= {"reasoning_start_text": opener, "skip_special_tokens": False}
    output = tiny.generate(PROMPT, **guide_fields("choice", labels), **fields, **kind)
    assert [each.text for each in output.sequences] == [labels[at] for at in indices_of(output)]
    assert len(set(indices_of(output))) == len(output.sequences)
    assert all(bool(each.reasoning) == (opener is None) for each in output.sequences)


@PATHS
def test_an_item_that_is_cut_short_has_no_index(tiny, path):
    guide = guide_fields("choice", [[10, 11, 12], [10, 12], [11], [11, 12, 13]]) | path
    output = tiny.generate(PROMPT, max_tokens=2, beam_width=4, **guide)
    found = {
        (*each.token_ids,): (each.choice_index, each.finish_reason) for each in output.sequences
    }
    assert found == {
        (10, 11): (-1, "length"),
        (10, 12): (-1, "length"),
        (11,): (2, "end_id"),
        (11, 12): (-1, "length"),
    }


def test_min_tokens_passes_over_an_item_that_can_go_on(tiny):
    guide = guide_fields("choice", [[10], [10, 11], [12]])
    for end_id in (None, -1):
        output = tiny.generate(
            PROMPT, max_tokens=4, beam_width=3, min_tokens=2, end_id=end_id, **guide
        )
        assert sorted(indices_of(output)) == [1, 2]


@pytest.mark.parametrize(
    "settings", [{}, extended({"dtype": "bfloat16", "kv_cache_dtype": "int8"})]
)
def test_wide_forks_copy_nothing_and_change_no_bit(start_tiny, monkeypatch, settings):
    llm, copies = start_tiny(enable_kv_cache_reuse=False, **settings), []
    copy_blocks = PagedCache.copy_blocks
    monkeypatch.setattr(PagedCache, "copy_blocks", lambda *a: copies.append(copy_blocks(*a)))
    fields = {"max_tokens": 32, "beam_width": 20, "end_id": -1, "return_log_probs": True}
    prompts = [list(range(1, length + 1)) for length in (128, 79)]
    wide = [llm.generate(prompt, **fields).sequences for prompt in prompts]
    assert not copies
    monkeypatch.setattr(plan, "WIDE_BEAM_WIDTH", 21)
    assert [llm.generate(prompt, **fields).sequences for prompt in prompts] == wide and copies


def test_4096_beams_rank_4096_items(start_tiny, tiny_oracle):
    items = [[10 + a, 80 + b] for a in range(64) for b in range(64)]
    sizes = {"max_beam_width": 4096, "max_batch_size": 4096, "kv_cache_tokens": 16 * 4200}
    fields = {"max_tokens": 3, "beam_width": 4096, "return_log_probs": True}
    output = start_tiny(**sizes).generate(PROMPT, **guide_fields("choice", items), **fields)
    assert sorted(indices_of(output)) == list(range(4096))
    some = output.sequences[::512]
    expected = ranked_exactly(tiny_oracle, [each.token_ids for each in some], [0])
    assert [each.beam_score for each in some] == pytest.approx([s for _, s in expected], abs=2e-4)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        (guide_fields("choice", ["a", 1]), "item 1 is 1, but must be a string"),
        (guide_fields("choice", [[10**6]]), "item 0 holds token id 1000000"),
        (guide_fields("choice", ["a"] * 9000 + [None]), "item 9000 is None"),
        (guide_fields("choice", "[" * 10**5), "not JSON"),
        (guide_fields("choice", " " * 2**23 + "[]"), "Load so many items as a catalogue"),
        (guide_fields("choice", ["a", "a"]) | {"exclude_choices": [1]}, "leaves no item"),
        (guide_fields("choice", ["a"]) | {"exclude_choices": [1]}, "from 0 to 0"),
        (guide_fields("choice", ["a"]) | {"exclude_choices": [-2]}, "from 0 to 0"),
        (guide_fields("choice", ["a"]) | {"exclude_choices": [0] * 2**19}, "the limit is 262144"),
        (guide_fields("regex", "a") | {"exclude_choices": [0]}, "exclude_choices needs a guide"),
        (guide_fields("choice", [[10]]) | {"bad_words_list": [[10]]}, "No legal token"),
        (SHOP, "none is loaded"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_with_the_reason(tiny, fields, reason):
    with pytest.raises(InvalidRequestError, match=reason):
        tiny.generate(PROMPT, max_tokens=4, beam_width=2, **fields)


def test_a_request_keeps_the_catalogue_that_it_arrived_under(start_tiny):
    llm = start_tiny()
    old = llm.load_catalog("shop", ["one", "two"])
    with paused(llm.engine):
        before = Submission(llm.engine, PROMPT, max_tokens=9, beam_width=4, **SHOP)
        new = llm.load_catalog("shop", ["three"])
        after = Submission(llm.engine, PROMPT, max_tokens=9, beam_width=4, **SHOP)
    outputs = before.result(), after.result()
    assert [each.catalog_version for each in outputs] == [old, new]
    assert [{s.text for s in each.sequences} for each in outputs] == [{"one", "two"}, {"three"}]


def test_a_file_is_replaced_under_load_and_a_bad_one_changes_nothing(
    start_tiny, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(catalogs, "POLL_SECONDS", 0.02)
    (file := tmp_path / "shop.txt").write_text("one\ntwo\n")
    llm, seen, stopped = start_tiny(catalogs={"shop": file}), [], threading.Event()

    def keep_asking():
        while not stopped.is_set():
            output = llm.generate(PROMPT, max_tokens=9, beam_width=4, **SHOP)
            seen.append((output.catalog_version, *sorted(each.text for each in output.sequences)))

    def replace_with(contents):
        (tmp_path / "next").write_bytes(contents)
        (tmp_path / "next").replace(file)

    (asker := threading.Thread(target=keep_asking)).start()
    try:
        wait_until(lambda: seen)
        replace_with(b"three\n\xff\n")
        wait_until(lambda: "line 2 is not UTF-8 text. Version" in caplog.text)
        replace_with(b"three\nfour\n")
        wait_until(lambda: len(set(seen)) > 1)
        assert asker.is_alive()
    finally:
        stopped.set()
        asker.join()
    assert [each[1:] for each in dict.fromkeys(seen)] == [("one", "two"), ("four", "three")]
    assert seen[0][0] != seen[-1][0]
