"""Items as people save them, and the trie that they become."""

import json
import logging
import random

import numpy as np
import pytest
import torch

from beamwright.constraints.choices.catalogs import Catalogs
from beamwright.constraints.choices.items import ItemReader
from beamwright.constraints.choices.trie import ROOT, Choices, Trie
from beamwright.errors import ConfigError
from beamwright.limits import MAX_ITEM_TOKENS

NAMES = [" New", " New York", "é聪", "<|im_start|>"]


@pytest.fixture
def reader(byte_level):
    return ItemReader(byte_level, len(byte_level), after_space=False)


@pytest.fixture
def catalogs(reader):
    yield (loaded := Catalogs(reader, {}))
    loaded.close()


def listed(choices, node=ROOT, path=()):
    """Every item that can be reached, by its tokens. No branch may lead nowhere."""
    found = {path: choices.index_at(node)} if choices.index_at(node) >= 0 else {}
    for token in choices.next_tokens(node).tolist():
        below = listed(choices, choices.trie.child(node, token), (*path, token))
        assert below
        found |= below
    return found


@pytest.mark.parametrize("seed", range(30))
def test_a_trie_holds_its_items_less_the_excluded(reader, seed):
    rng = random.Random(seed)
    items = [tuple(rng.choices(range(4), k=rng.randint(1, 5))) for _ in range(rng.randint(1, 80))]
    trie, firsts = Trie(reader.read_list(items)), {item: items.index(item) for item in items}
    assert listed(Choices(trie)) == firsts
    assert trie.repeats().tolist() == [at for at, item in enumerate(items) if firsts[item] != at]
    excluded = rng.choices(range(len(items)), k=rng.randint(1, 2 * len(items)))
    left = {item: at for item, at in firsts.items() if item not in [items[i] for i in excluded]}
    assert listed(Choices(trie).without(np.array(excluded))) == left
    for depth in range(6):
        prefixes = [item[:depth] for item in {item[: depth + 1] for item in items if item[depth:]}]
        fanouts = sorted(map(prefixes.count, set(prefixes)), reverse=True)
        assert [trie.most_children(depth, n) for n in (2, 5000)] == [sum(fanouts[:2]), sum(fanouts)]


def test_every_form_of_a_file_loads_alike(catalogs, byte_level, tmp_path):
    ids = byte_level.encode_words(NAMES)
    padded = np.array([own + [-1] * (12 - len(own)) for own in ids])
    forms = {
        "plain.txt": "\n".join(NAMES),
        "windows.txt": "\ufeff" + "\r\n".join(NAMES) + "\r\n",
        "joined.txt": "".join(f"\ufeff{name}\n" for name in NAMES),
        "mac.txt": "\r".join(NAMES),
        "gaps": "\n" + " \t\n\n  \n".join(NAMES) + "\n\n",
        "texts.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, NAMES)),
        "MIXED.JSONL": "\n".join(map(json.dumps, [*ids[:2], *NAMES[2:]])),
    }
    for name, text in forms.items():
        (tmp_path / name).write_bytes(text.encode())
    np.save(tmp_path / "wide.npy", padded)
    np.save(tmp_path / "odd.npy", np.asfortranarray(padded.astype(">i2")))
    sources = [*tmp_path.iterdir(), NAMES, np.array(NAMES), ids, padded, list(map(np.array, ids))]
    assert len({catalogs.load("names", source) for source in sources}) == 1
    assert catalogs.load("names", torch.tensor(padded)) == catalogs.load("names", NAMES)
    with pytest.raises(ConfigError, match="a set gives its items no index"):
        catalogs.load("names", set(NAMES))
    assert catalogs.load("names", NAMES) != catalogs.load("names", NAMES[::-1])


@pytest.mark.parametrize(
    ("name", "contents", "reason"),
    [
        ("a.txt", b"one\n\ncaf\xe9\n", "line 3 is not UTF-8"),
        ("a.txt", "one\ntwo".encode("utf-16"), "line 1 is not UTF-8"),
        ("a.txt", b" \n\n", "it has no items"),
        ("a.txt", b"a\n" + b"\x01" * (MAX_ITEM_TOKENS + 1), "line 2 is longer than the limit"),
        ("a.jsonl", b'"a"\n\n{"id": 1}\n', "line 3 is {'id': 1}, but must be a string or a list"),
        ("a.jsonl", b'"a"\n"b\n', "line 2 is not JSON"),
        ("a.jsonl", b"[" * 10**5, "line 1 is not JSON"),
        ("a.jsonl", b"[1]\n[2, 99999999999]", "line 2 holds token id 99999999999"),
        ("a.jsonl", b"[1, true]", "line 1 is .1, True., but must"),
        ("a.jsonl", b"[]", "line 1 is .., but must"),
        ("a.jsonl", b'["a", "b"]', "line 1 is .'a', 'b'., but must"),
        ("a.json", b'["a", "b"]', "Save an item a line"),
        ("a.csv", b"name\na", "Save an item a line"),
        ("a.txt", "one".encode("utf-16-le"), "line 1 is not UTF-8"),
        ("a.npy", b"a\nb\nc\nd\ne\n", "magic string"),
        ("a.npy", np.array([1, 2]), "two dimensions"),
        ("a.npy", np.array([[1.0]]), "holds float64"),
        ("a.npy", np.array([[1, 2], [-1, 2]]), "row 1 has -1 where a token should be"),
        ("a.npy", np.array([[1, 2], [-1, -1]]), "row 1 has -1 where a token should be"),
        ("a.npy", np.array([[1, 2], [2**32 + 1, 2]]), "row 1 holds token id 4294967297"),
        ("a.npy", np.array([[{}]]), "Object arrays"),
        ("a.txt", None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_the_place(catalogs, tmp_path, name, contents, reason):
    if isinstance(contents, bytes):
        (tmp_path / name).write_bytes(contents)
    elif contents is not None:
        np.save(tmp_path / name, contents)
    with pytest.raises(ConfigError, match=f"Catalogue shop cannot be loaded from .*: .*{reason}"):
        catalogs.load("shop", tmp_path / name)


def test_duplicates_are_reported(catalogs, caplog):
    with caplog.at_level(logging.WARNING):
        catalogs.load("shop", ["a", "b", "c", "b", "a"])
    assert "2 of its 5 items. Item 3 repeats item 1" in caplog.text
