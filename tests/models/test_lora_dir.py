"""Adapters that come and go while an engine serves."""

import gc
import json
import os
import shutil
import weakref
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from beamwright import LLM
from beamwright.errors import InvalidRequestError, NotFoundError
from beamwright.models.lora.peft_files import CONFIG_FILE, WEIGHTS_FILE
from beamwright.sampling_config import SamplingConfig
from tests.support.adapters import ROOM_FOR_TWO_ADAPTERS, adapted_oracle, wire_tensors
from tests.support.engines import Submission, paused
from tests.support.ranks import sharded_llm
from tests.support.tiny_models import save_tiny_model

PROMPT = list(range(5, 45))
FIELDS = {"max_tokens": 8, "end_id": -1}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loras")
    model, root = save_tiny_model(folder / "model"), folder / "inside"
    oracles = {name: adapted_oracle(model, seed=seed) for seed, name in enumerate(("one", "two"))}
    for name, oracle in oracles.items():
        oracle.save_pretrained(root / name)
    outside = shutil.copytree(root / "one", folder / "inside-not")
    (folder / "link").symlink_to(root)
    settings = {"lora_dir": folder / "link", "lora_cache_bytes": ROOM_FOR_TWO_ADAPTERS}
    with LLM(model, dtype="float32", kv_cache_tokens=1024, **settings) as llm:
        yield SimpleNamespace(llm=llm, root=root, outside=outside, oracles=oracles)


@pytest.fixture
def llm(world):
    yield world.llm
    for name in world.llm.engine.adapters.names:
        world.llm.unload_lora_adapter(name)


@pytest.fixture
def copy(world, tmp_path):
    return shutil.copytree(world.root / "two", world.root / tmp_path.name)


def assert_equals_peft(output, oracle):
    ids = oracle.generate(
        input_ids=torch.tensor([PROMPT]), max_new_tokens=FIELDS["max_tokens"], eos_token_id=None
    )
    assert output.sequences[0].token_ids == ids[0, len(PROMPT) :].tolist()


def ask(llm, **fields):
    return llm.generate(PROMPT, **FIELDS, **fields)


def test_open_requests_keep_their_weights_and_no_prefix_is_shared(world, llm):
    llm.load_lora_adapter("a", "one")
    old = weakref.ref(llm.engine.adapters.adapter_for(SamplingConfig(lora_name="a", **FIELDS)))
    # The engine's thread is held, so loading cannot depend on it.
    with paused(llm.engine):
        earlier = Submission(llm.engine, PROMPT, lora_name="a", **FIELDS)
        llm.unload_lora_adapter("a")
        gc.collect()
        llm.load_lora_adapter("a", "two")
    assert_equals_peft(first := earlier.result(), world.oracles["one"])
    assert_equals_peft(second := ask(llm, lora_name="a"), world.oracles["two"])
    assert first.sequences != second.sequences and second.metrics.kv_cache_reused_blocks == 0
    assert ask(llm, lora_name="a").metrics.kv_cache_reused_blocks == 2
    gc.collect()
    assert old() is None


def test_files_that_are_saved_over_count_only_once_they_are_loaded(world, llm, copy):
    llm.load_lora_adapter("a", copy)
    shutil.copyfile(world.root / "one" / WEIGHTS_FILE, copy / WEIGHTS_FILE)
    with pytest.raises(InvalidRequestError, match="already been loaded"):
        llm.load_lora_adapter("a", copy)
    assert_equals_peft(ask(llm, lora_name="a"), world.oracles["two"])
    llm.load_lora_adapter("a", copy, load_inplace=True)
    assert_equals_peft(ask(llm, lora_name="a"), world.oracles["one"])


@pytest.mark.extended
def test_every_rank_follows_a_replacement(world):
    with sharded_llm(world.llm.engine.config.model, 2, lora_dir=world.root) as llm:
        for name in ("one", "two", "one"):
            llm.load_lora_adapter("a", name, load_inplace=True)
            assert_equals_peft(ask(llm, lora_name="a"), world.oracles[name])
            gc.collect()


def test_nothing_outside_the_folder_is_read(world, llm, copy):
    (copy / "out").symlink_to(world.outside)
    (copy / "loop").symlink_to("loop")
    paths = world.outside, "../inside-not", "../absent", copy / "out", copy / "loop/../out"
    for path in paths:
        with pytest.raises(InvalidRequestError, match="leads outside"):
            llm.load_lora_adapter("a", path)
    for path in ("absent", "someone/on-the-hub", "x" * 300, copy / "loop"):
        with pytest.raises(NotFoundError):
            llm.load_lora_adapter("a", path)
    for name in (WEIGHTS_FILE, CONFIG_FILE):
        (copy / name).unlink()
        (copy / name).symlink_to(world.outside / name)
        with pytest.raises(InvalidRequestError, match=f"{name} leads outside"):
            llm.load_lora_adapter("a", copy)
    (copy / "in").symlink_to("../one")
    llm.load_lora_adapter("a", f"two/../{copy.name}/in/")
    assert_equals_peft(ask(llm, lora_name="a"), world.oracles["one"])


def set_options(**options):
    def edit(folder):
        path = folder / CONFIG_FILE
        path.write_text(json.dumps(json.loads(path.read_text()) | options))

    return edit


def change_weights(change):
    def edit(folder):
        path = folder / WEIGHTS_FILE
        save_file({key: change(value).clone() for key, value in load_file(path).items()}, path)

    return edit


def make_pipe(folder):
    (folder / WEIGHTS_FILE).unlink()
    os.mkfifo(folder / WEIGHTS_FILE)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda folder: os.truncate(folder / WEIGHTS_FILE, 5000), "incomplete"),
        (lambda folder: os.truncate(folder / WEIGHTS_FILE, 2**36), "limit is 600000"),
        (lambda folder: os.truncate(folder / CONFIG_FILE, 9), "not JSON"),
        (lambda folder: (folder / CONFIG_FILE).write_text("[" * 10**5), "recursion"),
        (make_pipe, f"has no {WEIGHTS_FILE}"),
        (set_options(use_dora=True), "use_dora"),
        (set_options(alpha_pattern={"(": 1}), "alpha_pattern"),
        (set_options(alpha_pattern={r"(?P<a>.|..|.?.)*(?P=a)\d{9}": 1}), "timed out"),
        (change_weights(lambda matrix: matrix[1:]), "the model needs"),
        (change_weights(lambda matrix: matrix / 0), "not finite"),
    ],
)
def test_a_bad_adapter_is_refused_and_the_old_one_stays(world, llm, copy, spoil, cause):
    llm.load_lora_adapter("a", "one")
    spoil(copy)
    with pytest.raises(InvalidRequestError, match=cause):
        llm.load_lora_adapter("a", copy, load_inplace=True)
    assert_equals_peft(ask(llm, lora_name="a"), world.oracles["one"])


def test_a_config_may_have_a_bom_and_crlf(world, llm, copy):
    path = copy / CONFIG_FILE
    path.write_text(path.read_text() + "\n", "utf-8-sig", newline="\r\n")
    llm.load_lora_adapter("a", copy)
    assert_equals_peft(ask(llm, lora_name="a"), world.oracles["two"])


def test_loaded_and_sent_adapters_share_their_room(world, llm):
    sent = {"lora_task_id": 1, **wire_tensors(world.oracles["one"])}
    ask(llm, **sent)
    llm.load_lora_adapter("a", "one")
    ask(llm, lora_task_id=1)
    llm.load_lora_adapter("b", "two")
    llm.load_lora_adapter("b", "one", load_inplace=True)
    with pytest.raises(InvalidRequestError, match="not in the cache"):
        ask(llm, lora_task_id=1)
    with pytest.raises(InvalidRequestError, match="loaded adapters take"):
        ask(llm, **sent)
    with pytest.raises(InvalidRequestError, match=f"lora_cache_bytes is {ROOM_FOR_TWO_ADAPTERS}"):
        llm.load_lora_adapter("c", "two")
    llm.unload_lora_adapter("a")
    assert_equals_peft(ask(llm, **sent), world.oracles["one"])
