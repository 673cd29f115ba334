"""N-gram drafts on a task that copies from its prompt, and on one that does not."""

import statistics
import time

from beamwright import LLM
from scripts.bench.harness import DTYPE, MODEL, Table, report, times

DRAFTS, NEW_TOKENS, ROUNDS = 8, 96, 5
_PASSAGE = (
    "The ferry leaves the north pier at seven, unless the tide is too low for it to clear the "
    "sandbar. Passengers with bicycles board first and stand them against the rail on the left. "
    "Tea is sold from a hatch behind the wheelhouse, and only coins are taken. On the island a bus "
    "meets every crossing and runs to the lighthouse by way of the school and the old quarry. The "
    "last boat back sails at dusk, and those who miss it can ask for a bed at the farm."
)
_COPYING = f"Text:\n{_PASSAGE}\n\nThe same text again:\nThe ferry leaves"
_WRITING = "A short history of the bicycle.\n\nThe first"
# Left to greedy decoding, a small model falls into loops, which would flatter the drafts.
TASKS = {
    "copying, greedy (target: 1.8 ×)": (_COPYING, {}),
    "free writing, sampled (target: 0.95 ×)": (_WRITING, {"temperature": 0.8, "seed": 1}),
}


def run(llm: LLM, task: tuple[str, dict[str, float]], drafts: int) -> tuple[float, float]:
    """Tokens a second, prompt included, and the share of drafts accepted."""
    prompt, fields = task
    start = time.perf_counter()
    output = llm.generate(
        prompt, max_tokens=NEW_TOKENS, end_id=-1, num_draft_tokens=drafts, **fields
    )
    return NEW_TOKENS / (time.perf_counter() - start), output.metrics.acceptance_rate


def main() -> None:
    rows = []
    with LLM(MODEL, dtype=DTYPE, kv_cache_tokens=1024, enable_kv_cache_reuse=False) as llm:
        for name, task in TASKS.items():
            _, accepted = run(llm, task, DRAFTS)
            rounds = [[run(llm, task, drafts)[0] for drafts in (0, DRAFTS)] for _ in range(ROUNDS)]
            plain, drafted = map(statistics.median, zip(*rounds, strict=True))
            rows.append((name, plain, drafted, times(drafted / plain), f"{accepted:.0%}"))
    title = f"One request of {NEW_TOKENS} new tokens with {DRAFTS} n-gram drafts, in process"
    columns = ("Task", "Plain, tokens/s", "With drafts", "Ratio", "Drafts accepted")
    report("speculation", Table(title, columns, rows))


if __name__ == "__main__":
    main()
