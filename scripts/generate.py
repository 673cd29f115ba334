"""Writes the files that come from the field table: model_repository/ and docs/fields.md.

Run it from the repository's root as `python -m scripts.generate`.
"""

from collections.abc import Iterable
from pathlib import Path

from beamwright.engine_config import EngineConfig
from beamwright.fields import FIELDS_BY_TOPIC, Field
from beamwright.triton_backend.config import tensors
from beamwright.triton_backend.repository import write_repository

_INTRODUCTION = """\
# Request fields

<!-- Written by scripts/generate.py, from its own prose and backend_src/beamwright/fields.py. -->

Every entry point takes every field below under each of its names: as a tensor, as a key of a
`/generate` body, and as a keyword of the client and of `LLM.generate`. A field is honoured, or the
request is refused with a message that names it. Two names of one field must agree.

The prompt is `text_input` (STRING `[1]`), or `input_ids` (INT32 `[-1]`) on `tensorrt_llm`. Shapes
leave out the batch axis, so a scalar is sent as `[batch, 1]`. [triton.md](triton.md) covers
batches, streams and the `stop` tensor.

## How a token is picked

A request is greedy when `temperature` is 0, or `top_k` is 1, or none of `top_k`, `top_p` and
`min_p` is set and `temperature` is unset or exactly 1. Otherwise it samples: `top_p` 1 asks for
plain sampling. Beam search never samples. It accepts the neutral values that clients send by
default (`top_k` 1, `top_p` 0 or 1, `temperature` 0 or 1) and refuses others. The beam fields do
nothing at width 1.

The controls act in this order: bias, repetition, presence and frequency, bans and the grammar,
temperature, top-k, top-p, min-p. With beams the first four act on log-probabilities. Top-k and
top-p keep every token that ties with the last one kept. A request that is left with no legal token
fails alone.

Of the stop strings, the match that ends first wins, also inside a token, and the text is cut
there. A stream holds back only text that could still become an excluded stop string. A stop
string may name whole special tokens among its text, as in `<|im_start|>user`.

A `[2, -1]` list holds all its tokens in row 0, and in row 1 the offset at which each sequence
ends, padded with -1: (5, 7) and (9) are `[[5, 7, 9], [2, 3, -1]]`. `LLM.generate` takes
`[[5, 7], [9]]` instead.

## Fields that exclude each other

Any two fields work together, except these. Neutral values, such as an `end_id` of -1, are accepted.

- `beam_width` or `beam_width_array` with `temperature`, `top_k`, `top_p`, `min_p`, `top_p_decay`,
  `num_draft_tokens` or `draft_input_ids`: beams neither sample nor take drafts.
- `draft_input_ids` with `num_return_sequences`, `num_draft_tokens` or `logits_processors`: one step
  checks one sequence's draft.
- `complete_guide` with `stop_words`, `stop_words_list`, `draft_input_ids`, `no_repeat_ngram_size`
  or `keep_special_tokens`: they could keep the answer from closing.
- `ignore_eos` with `end_id`: both set the end tokens.
- `guidance_start_token_id` with `guidance_start_text`: a request has one trigger.
- `lora_name` with `lora_task_id`: a request has one adapter.
"""
_OUTPUTS = """\
## Outputs

A response covers one row of the request. W is the number of beams, best first; on a unary model it
is also the number of sequences. The four texts have no batch axis, and outputs with no shape
given are `[1, 1]`. What describes the prompt comes once, in the row's first response.
"""
_PERF_OUTPUTS = "With `return_perf_metrics` these come too. Times are on a monotonic clock.\n"


def render_fields_page() -> str:
    parts = [_INTRODUCTION]
    for topic, fields in FIELDS_BY_TOPIC.items():
        table = _table(("Names", "Type", "Default", "Meaning"), map(_field_cells, fields))
        parts += [f"## {topic}\n", table]
    parts += [_OUTPUTS, _output_table(tensors.RESULT_OUTPUTS)]
    parts += [_PERF_OUTPUTS, _output_table(tensors.PERF_OUTPUTS)]
    return "\n".join(parts)


def generate(root: Path) -> None:
    write_repository(root / "model_repository", EngineConfig())
    (root / "docs").mkdir(exist_ok=True)
    (root / "docs" / "fields.md").write_text(render_fields_page())


def _field_cells(field: Field) -> tuple[str, ...]:
    names = ", ".join(f"`{spelling}`" for spelling in field.spellings)
    return names, f"{field.wire_type} `{list(field.dims)}`", field.default, field.description


def _output_table(specs: Iterable[tensors.TensorSpec]) -> str:
    rows = [(f"`{spec.name}`", spec.wire_type, spec.description) for spec in specs]
    return _table(("Output", "Type", "Meaning"), rows)


def _table(heads: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [heads, ("---",) * len(heads), *rows])


if __name__ == "__main__":
    generate(Path(__file__).parents[1])
