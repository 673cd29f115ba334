"""For each row of the field table, a proof that the field does what it says on any tiny model."""

from tests.support.field_proofs import picking, results, searching  # noqa: F401
from tests.support.field_proofs.common import ADAPTER, LORA_MATRICES, PROMPT, PROOFS, VIRTUAL_TOKENS

__all__ = ["ADAPTER", "LORA_MATRICES", "PROMPT", "PROOFS", "VIRTUAL_TOKENS"]
