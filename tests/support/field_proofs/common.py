"""The register of proofs, and what several of them use."""

import numpy as np

PROMPT = "one one one one, two, three"
VIRTUAL_TOKENS = ("<v0>", "<v1>")
ADAPTER = "adapter"
NOISE = np.random.default_rng(0).normal(size=(2, 128)).astype(np.float16)
LORA_MATRICES = {"A": NOISE[0].reshape(2, 64), "B": NOISE[1].reshape(64, 2)}
PROOFS = {}

LOGITS = {"return_generation_logits": True}
HOT = {"temperature": 5, "seed": 1, **LOGITS}
SCORED = {"return_log_probs": True}


def proves(*keywords):
    def register(proof):
        PROOFS.update(dict.fromkeys(keywords, proof))
        return proof

    return register


def proves_together(**values_of):
    """For fields that only come together. The proof gets a `contrast` that sends them all."""

    def register(proof):
        for keyword in values_of:

            def run(probe, keyword=keyword):
                partners = {name: value_of(probe) for name, value_of in values_of.items()}
                value = partners.pop(keyword)
                proof(probe, lambda **others: probe.contrast(value, None, partners, **others))

            PROOFS[keyword] = run
        return proof

    return register


def steps_of(answer):
    return list(zip(answer.ids[0], answer["generation_logits"][0], strict=True))


def ranks_of(answer):
    return [int((row > row[token]).sum()) for token, row in steps_of(answer)]


def first_choices_of(probe):
    return np.argsort(-probe.plain["generation_logits"][0, 0]).tolist()


def texts_of(answers):
    return [answer.texts[0] for answer in answers]
