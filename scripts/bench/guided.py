"""What a cached grammar costs a full batch."""

import json
import statistics

from beamwright import LLM
from scripts.bench.harness import DTYPE, MODEL, Table, random_prompts, report, seconds

REQUESTS, NEW_TOKENS, ROUNDS = 32, 64, 9
_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["admin", "editor", "reader"]},
        "active": {"type": "boolean"},
    },
    "required": ["name", "age", "role", "active"],
}
# More people than fit in NEW_TOKENS, so that every request does the same work.
_SCHEMA = {"type": "array", "items": _PERSON, "minItems": 10}
GUIDES = {
    "none": (None, None),
    "json_schema": ("json_schema", json.dumps(_SCHEMA)),
    "regex": ("regex", r"([A-Z][a-z]+( [a-z]+)*\. ){40}"),
}


def tokens_per_second(llm: LLM, guide_type: str | None, guide: str | None, count: int) -> float:
    outputs = []
    elapsed = seconds(
        lambda: outputs.extend(
            llm.generate(
                random_prompts(REQUESTS, 64),
                progress=False,
                max_tokens=count,
                end_id=-1,
                temperature=0.8,
                top_p=0.9,
                guided_decoding_guide_type=guide_type,
                guided_decoding_guide=guide,
            )
        )
    )
    return sum(len(output.token_ids) for output in outputs) / elapsed


def main() -> None:
    with LLM(MODEL, dtype=DTYPE, kv_cache_tokens=8192) as llm:
        for guide in GUIDES.values():
            tokens_per_second(llm, *guide, 2)
        rounds = [
            [tokens_per_second(llm, *guide, NEW_TOKENS) for guide in GUIDES.values()]
            for _ in range(ROUNDS)
        ]
    # Each run is set against the unguided one of its round, since a machine's speed drifts.
    rows = []
    for index, name in enumerate(GUIDES):
        speed = statistics.median(speeds[index] for speeds in rounds)
        shares = sorted(speeds[index] / speeds[0] for speeds in rounds)
        spread = f"{shares[0]:.0%} to {shares[-1]:.0%}" if index else ""
        rows.append((name, speed, f"{statistics.median(shares):.0%}", spread))
    title = f"{REQUESTS} sampled requests of {NEW_TOKENS} new tokens, in process (target: 90%)"
    columns = ("Guide, cached", "Tokens/s", "Of unguided, median", f"In {ROUNDS} rounds")
    report("guided", Table(title, columns, rows))


if __name__ == "__main__":
    main()
