"""Choices and catalogues on the real server."""

import random
from pathlib import Path

import pytest

from tests.support.guides import guide_fields
from tests.support.openai_api import sdk_for
from tests.support.oracle import Oracle
from tests.support.server import wait_until
from tests.support.wire import GPT2

SHOP = guide_fields("catalog", "shop")
REVIEW = "Review: dull and far too long. Sentiment:"


def test_four_labels_come_once_each_with_the_scores_of_plain_passes(gpt2):
    labels, oracle = [" positive", " negative", " neutral", " mixed"], Oracle(GPT2)
    fields = {"max_tokens": 4, "beam_width": 4, "return_log_probs": True}
    answer = gpt2.ask(REVIEW, **guide_fields("choice", labels), **fields)
    assert answer.texts == [labels[index] for index in answer["choice_index"].flat]
    assert sorted(answer.texts) == sorted(labels)
    for ids, score in zip(answer.ids, answer["beam_scores"].flat, strict=True):
        rows = oracle.logits(gpt2.core.tokenizer.encode(REVIEW) + ids)[-2:].log_softmax(1)
        expected = rows[0, ids[0]] + rows[1, oracle.end_ids[0]]
        assert score == pytest.approx(expected.item(), abs=1e-3)


def test_an_item_may_start_another(gpt2):
    items = ["New", "New York", "New York City"]
    answer = gpt2.ask("City:", **guide_fields("choice", items), max_tokens=8, beam_width=8)
    assert sorted(answer.texts) == items


def test_64_beams_over_35000_names_give_what_transformers_gives(all_tiny, tiny_model):
    rng, tokenizer = random.Random(0), all_tiny.core.tokenizer
    names = sorted(
        {"".join(rng.choices("abcdefghijkl", k=rng.randint(5, 8))) for _ in range(37000)}
    )
    fields = {"max_tokens": 10, "beam_width": 64, "end_id": 0}
    answer = all_tiny.ask("Name:", **guide_fields("choice", names), **fields)
    items = tokenizer(names).input_ids
    expected = Oracle(tiny_model[0]).generate(tokenizer.encode("Name:"), items=items, **fields)
    assert answer.ids == [tokens for tokens, _ in expected]
    assert len(names) > 35000 and len(set(answer.texts)) == 64


def test_special_tokens_are_items(all_tiny):
    items = ["<|im_start|><|im_start|>", "<|endoftext|>", "<|im_start|><|endoftext|>"]
    answer = all_tiny.ask("Id:", **guide_fields("choice", items), max_tokens=2, beam_width=4)
    named = [all_tiny.core.tokenizer.decode(ids) for ids in answer.ids]
    assert named == [items[index] for index in answer["choice_index"].flat]
    assert (sorted(named), answer.texts) == (sorted(items), [""] * 3)


def test_a_catalogue_is_served_everywhere_and_replaced(all_tiny, tiny_model):
    file, fields = Path(tiny_model[0], "shop.txt"), {"max_tokens": 9, "beam_width": 4, **SHOP}

    def ask():
        return all_tiny.core.ask("Buy", exclude_choices=[0], **fields)

    before = all_tiny.ask("Buy", exclude_choices=[0, -1], **fields)
    assert sorted(before.texts) == ["milk", "tea"]
    all_tiny.assert_refuses(
        "one of the catalogues shop", "Buy", **fields | guide_fields("catalog", "x")
    )
    file.write_text("[]\n" + "a" * 10**6)
    wait_until(lambda: "line 2 is longer than the limit" in all_tiny.server.log())
    assert ask()["catalog_version"] == before["catalog_version"]
    file.write_text("salt\nrice\nrice\n")
    wait_until(lambda: ask()["catalog_version"] != before["catalog_version"])
    assert ask().texts == ["rice"] and "Item 2 repeats item 1" in all_tiny.server.log()
    notice = f"shop has 3 items, in version {ask()['catalog_version'][0].decode()}"
    wait_until(lambda: notice in all_tiny.server.log())


@pytest.mark.parametrize("stream", [False, True])
def test_completions_name_each_item(chat_server, stream):
    sdk, cities = sdk_for(chat_server), [" Paris", " Lyon", " London", " New York", " New Delhi"]
    reply = sdk.completions.create(
        model=sdk.models.list().data[0].id,
        prompt="The largest city of France is",
        n=5,
        stream=stream,
        extra_body={"beam_width": 5, "end_id": -1, "return_log_probs": True}
        | guide_fields("catalog", "cities"),
    )
    choices = [choice for chunk in (reply if stream else [reply]) for choice in chunk.choices]
    texts = ["".join(each.text for each in choices if each.index == at) for at in range(5)]
    ended = [choice for choice in choices if choice.finish_reason]
    assert texts == [cities[choice.choice_index] for choice in ended]
    assert (texts[0], sorted(texts)) == (" Paris", sorted(cities))
    sums = [choice.outputs["cum_log_prob"] for choice in ended]
    assert sums == [choice.outputs["beam_score"] for choice in ended] == sorted(sums, reverse=True)
    assert len({choice.catalog_version for choice in ended}) == 1
