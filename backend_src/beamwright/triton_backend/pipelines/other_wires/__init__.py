"""The tensors of Triton's other LLM backends, mapped onto the core's."""
