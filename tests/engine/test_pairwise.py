"""Each pair of controls, on each kind of cache, equals a plain loop or is refused as documented."""

import functools
import random
import re
from contextlib import suppress
from itertools import combinations, product

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from beamwright import LLM, InvalidRequestError
from beamwright.fields import FIELDS
from beamwright.kernels.transfers import Download
from beamwright.scheduling import plan
from tests.support import controls
from tests.support.adapters import adapted_oracle, wire_tensors
from tests.support.cache_kinds import KINDS, MAIN_KINDS
from tests.support.controls import COMMON, CONTROLS, LANGUAGES, NUM_DRAFTS, PROMPT, TOKENS
from tests.support.covering import cover_pairs
from tests.support.docs import ROOT
from tests.support.engines import Submission, assert_nothing_held, paused, preempt_at_random
from tests.support.marks import extended
from tests.support.paged import embeddings_of, load_oracle
from tests.support.plain_loop import NoLegalTokenError, PlainLoop
from tests.support.seq2seq import START, save_seq2seq
from tests.support.shrunken import save_shrunken_model
from tests.support.tiny_models import save_tiny_model

WALKS = (0, 10), (1, 10), (2, 6)
"""Seeds, and the controls in a request. With fewer, one hides another's effect less often."""
SETTINGS = {"dtype": "float32", "kv_cache_tokens": 2048, "max_num_tokens": 48, "max_batch_size": 32}


def documented_exclusions():
    """Each item of the manual's list names fields, and then those that they are refused with."""
    section = (ROOT / "docs/fields.md").read_text().split("## Fields that exclude")[1]
    rows = re.findall(r"^- (.*?) with (.*?):", section.split("\n## ")[0], re.MULTILINE | re.DOTALL)
    cells = ([re.findall(r"`(\w+)`", cell) for cell in row] for row in rows)
    return [set(pair) for row in cells for pair in product(*row)]


EXCLUSIONS = documented_exclusions()


def set_a_field_differently(one, other):
    return any(one[name] != other[name] for name in one.keys() & other.keys())


def exclusions_in(fields):
    acting = {name for name, value in fields.items() if (name, value) != ("end_id", -1)}
    return [pair for pair in EXCLUSIONS if pair <= acting]


@functools.cache
def covering_requests(seed, size):
    def go_together(*pair):
        one, other = (CONTROLS[at] for at in pair)
        return not (set_a_field_differently(one, other) or exclusions_in(one | other))

    groups = cover_pairs(len(CONTROLS), go_together, size, random.Random(seed))
    return [[CONTROLS[at] for at in group] for group in groups]


def merged(group):
    return functools.reduce(dict.__or__, group, COMMON)


class Subject:
    """A model of one kind, in an engine and in transformers."""

    def __init__(self, kind, folder):
        self.kind, model, sizes = kind, folder / "model", {"vocab_size": len(TOKENS)}
        if kind == "plain":
            save_tiny_model(model, **sizes)
        elif kind == "encoder":
            save_seq2seq(model, "t5", **sizes)
        else:
            save_shrunken_model(model, KINDS[kind][0], **KINDS[kind][1], **sizes)
        self.tokenizer = controls.save_tokenizer(model)
        self._encode = functools.cache(
            lambda text, adds: self.tokenizer.encode(text, add_special_tokens=adds)
        )
        loader = AutoModelForSeq2SeqLM if kind == "encoder" else AutoModelForCausalLM
        self._base, base = (load_oracle(model, loader=loader) for _ in range(2))
        target = {"state": "in_proj", "fallback": "out_proj", "encoder": "o"}.get(kind, "o_proj")
        self._adapted = adapted_oracle(None, base=base, target_modules=[target])
        self._adapted.save_pretrained(folder / "adapter")
        self.refused = {"lora_task_id"} if kind == "encoder" else {"decoder_text_input"}
        self.refused |= {"num_draft_tokens"} if kind == "fallback" else set()
        # The wire has no id for the target, or transformers looks each token up in every layer.
        self._untestable = {"lora_task_id"} if target != "o_proj" else set()
        self._untestable |= {"prompt_embedding_table"} if kind == "shared" else set()
        self._logits = {}
        self.llm = LLM(
            model,
            loras={"own": str(folder / "adapter")},
            catalogs={"items": controls.ITEMS},
            logits_processors={"favour_the_next_id": controls.favour_the_next_id},
            **SETTINGS,
        )

    def fields_of(self, group):
        """Of the controls that it takes. Drafts are what it would write, but for the last."""
        left_out = self.refused | self._untestable
        fields = merged(each for each in group if left_out.isdisjoint(each))
        if "draft_input_ids" in fields:
            plain = {name: value for name, value in fields.items() if "draft" not in name}
            tokens = ()
            with suppress(NoLegalTokenError):
                tokens = self.plain_loop(plain).run()[0].tokens[: NUM_DRAFTS - 1]
            fields["draft_input_ids"] = [*tokens, *controls.ids("b") * NUM_DRAFTS][:NUM_DRAFTS]
        if "draft_logits" in fields:
            fields["draft_logits"] = 3 * np.eye(len(TOKENS))[fields["draft_input_ids"]]
        return fields

    def submit(self, fields):
        engine, own = self.llm.engine, dict(fields)
        if "logits_processors" in fields:
            own["logits_processors"] = [each.__name__ for each in fields["logits_processors"]]
        if "lora_task_id" in fields:
            own |= {"lora_task_id": 1, **wire_tensors(self._adapted)}
        return Submission(engine, self._input_ids(fields), **own)

    def prompts(self, fields):
        """The encoder's tokens, and the decoder's."""
        given = tuple(self._input_ids(fields)[-fields.get("truncate_prompt_tokens", 0) :])
        if self.kind != "encoder":
            return (), given
        start = self._encode(fields.get("decoder_text_input", ""), False)
        return given, (START, *start)

    def plain_loop(self, fields):
        def next_logits(contexts):
            return [rows[-1] for rows in self.logits(fields, contexts)]

        language = LANGUAGES.get(fields.get("guided_decoding_guide_type"))
        return PlainLoop(next_logits, self.tokenizer, self.prompts(fields)[1], fields, language)

    @torch.inference_mode()
    def logits(self, fields, contexts):
        is_adapted = "lora_name" in fields or "lora_task_id" in fields
        source = self.prompts(fields)[0]
        if new := [each for each in contexts if (is_adapted, source, each) not in self._logits]:
            model = self._adapted if is_adapted else self._base
            read = [source] * len(new) if source else new
            inputs = {"input_ids": torch.tensor(read)}
            if inputs["input_ids"].max() >= len(TOKENS):
                table = np.float32(fields["prompt_embedding_table"])
                inputs = {"inputs_embeds": embeddings_of(model, inputs["input_ids"], table)[0]}
            if source:
                inputs["decoder_input_ids"] = torch.tensor(new)
            for context, rows in zip(new, model(**inputs, use_cache=False).logits, strict=True):
                # LongRoPE's positions depend on the whole length.
                for end in range(len(rows) if self.kind == "long_rope" else 1, len(rows) + 1):
                    self._logits[is_adapted, source, context[:end]] = rows[:end]
        return [self._logits[is_adapted, source, each] for each in contexts]

    def _input_ids(self, fields):
        *start, last = self._encode(PROMPT, fields.get("add_special_tokens", True))
        return [*start, *range(len(TOKENS), len(TOKENS) + fields.get("prompt_vocab_size", 0)), last]


def expected_of(subject, fields):
    """The attributes of the request's prompt, and of each of its sequences."""
    loop, prompt, get = subject.plain_loop(fields), subject.prompts(fields)[1], fields.get
    echoed = () if get("exclude_input_in_output", True) or get("stream") else prompt
    parts = [{}]
    if get("return_context_logits") or get("return_prompt_log_probs"):
        (logits,) = subject.logits(fields, [prompt])
        if get("return_context_logits"):
            parts[0]["logits"] = logits
        if get("return_prompt_log_probs") and max(prompt) < len(TOKENS):
            parts[0]["log_probs"] = logits.log_softmax(1)[range(len(prompt) - 1), prompt[1:]]
    for sequence in loop.run():
        own = {
            "token_ids": [*echoed, *sequence.tokens],
            "reasoning": sequence.reasoning,
            "text": loop.shown(each for each in echoed if each < len(TOKENS)) + sequence.text,
            "finish_reason": sequence.reason,
        }
        logits = torch.stack([torch.zeros(len(TOKENS)), *sequence.logits])[1:]
        log_probs = logits.log_softmax(1)
        if get("guided_decoding_guide_type") in ("choice", "catalog"):
            own["choice_index"] = loop.choice_index(sequence)
        if get("return_log_probs"):
            own["log_probs"] = log_probs[range(len(logits)), list(sequence.tokens)]
            is_beam = sequence.score is not None
            own["cum_log_prob"] = (
                torch.tensor(sequence.total) if is_beam else own["log_probs"].sum()
            )
            own["beam_score"] = torch.tensor(sequence.score) if is_beam else None
        if count := get("num_top_log_probs"):
            own["top_log_probs"], top_ids = log_probs.topk(count)
            own["top_log_prob_ids"] = top_ids.tolist()
        if get("return_generation_logits"):
            own["generation_logits"] = logits
        parts.append(own)
    return parts


def assert_equal(submission, subject, fields):
    try:
        output = submission.result()
    except InvalidRequestError as error:
        assert "No legal token" in str(error)
        with pytest.raises(NoLegalTokenError):
            expected_of(subject, fields)
        return
    # One pass over what the engine wrote gives most of the logits that the loop will ask for.
    for each in output.sequences[:1] if output.is_beam_search else output.sequences:
        written = each.token_ids[len(each.token_ids) - each.num_generated :]
        subject.logits(fields, [(*subject.prompts(fields)[1], *written)])
    expected = expected_of(subject, fields)
    for found, wanted in zip([output.prompt, *output.sequences], expected, strict=True):
        for name, value in wanted.items():
            if isinstance(value, torch.Tensor):
                ours = np.reshape(getattr(found, name), value.shape)
                np.testing.assert_allclose(ours, value, atol=2e-3, err_msg=name)
            else:
                assert getattr(found, name) == value, name


@pytest.fixture(scope="module")
def subject_of(tmp_path_factory):
    subjects = {}

    def subject(kind):
        if kind not in subjects:
            subjects[kind] = Subject(kind, tmp_path_factory.mktemp(kind))
            engine, rng = subjects[kind].llm.engine, random.Random(0)
            engine.control(lambda batch: preempt_at_random(batch, rng)).result()
        return subjects[kind]

    yield subject
    for each in subjects.values():
        each.llm.close()


def test_every_field_has_a_control():
    assert set().union(*CONTROLS) == {field.keyword for field in FIELDS}


def test_every_control_changes_some_result(subject_of):
    """Or else its pairs would prove nothing."""

    def result(group):
        subject = subject_of("encoder" if "decoder_text_input" in control else "plain")
        with suppress(NoLegalTokenError):
            return str(expected_of(subject, subject.fields_of(group)))
        return None

    for control in CONTROLS[: -len(controls.WITHOUT_EFFECT)]:
        # Its own field is its last. The others stay, if they are a control of their own.
        partners = dict([*control.items()][:-1])
        kept = [partners] * (partners in CONTROLS)
        groups = (each for walk in WALKS for each in covering_requests(*walk) if control in each)
        others = ([each for each in group if each is not control] for group in groups)
        assert any(result([*rest, control]) != result([*rest, *kept]) for rest in others), control


def test_what_the_manual_excludes_is_refused_by_name(subject_of):
    subject, met = subject_of("plain"), []
    for pair in combinations(CONTROLS, 2):
        if not set_a_field_differently(*pair) and (exclusions := exclusions_in(merged(pair))):
            fields = merged(pair) | {"draft_logits": None}
            if "draft_input_ids" in fields:
                fields["draft_input_ids"] = [5]
            with pytest.raises(InvalidRequestError, match="|".join(set().union(*exclusions))):
                subject.submit(fields)
            met += exclusions
    assert [pair for pair in EXCLUSIONS if pair not in met] == []


@pytest.mark.parametrize(
    ("kind", "seed", "size", "is_as_on_a_gpu"),
    [
        *(("plain", *WALKS[0], is_as_on_a_gpu) for is_as_on_a_gpu in (False, True)),
        *((kind, 0, 16, True) for kind in (*MAIN_KINDS, "encoder")),
        *(
            extended(kind, seed, size, seed % 2 == 0)
            for kind in ("plain", *KINDS, "encoder")
            for seed, size in WALKS[1:]
        ),
    ],
)
def test_every_other_pair_equals_the_plain_loop(
    subject_of, monkeypatch, kind, seed, size, is_as_on_a_gpu
):
    """Requests of `size` controls run all at once, in chunks and preempted.

    As on a GPU, results come a step late, and searches take the wide ones' paths.
    """
    subject = subject_of(kind)
    if is_as_on_a_gpu:
        monkeypatch.setattr(Download, "done", lambda _: False)
        monkeypatch.setattr(plan, "WIDE_BEAM_WIDTH", 3)
    for name in subject.refused - {"lora_task_id"}:
        with pytest.raises(InvalidRequestError, match=name):
            subject.submit(merged(each for each in CONTROLS if name in each))
    requests = [subject.fields_of(group) for group in covering_requests(seed, size)]
    with paused(subject.llm.engine):
        submissions = list(map(subject.submit, requests))
    failures = []
    for submission, fields in zip(submissions, requests, strict=True):
        try:
            assert_equal(submission, subject, fields)
        except (AssertionError, ValueError, NoLegalTokenError) as error:
            error.add_note(str({name: str(value)[:40] for name, value in fields.items()}))
            failures.append(error)
    if failures:
        raise ExceptionGroup(f"{len(failures)} of {len(requests)} requests", failures[:3])
    assert_nothing_held(subject.llm.engine)
