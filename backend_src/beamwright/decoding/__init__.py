"""From logits to tokens: sampling, beam search and speculation."""
