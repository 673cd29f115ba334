"""Loading and unloading LoRA adapters while serving, on all the engines of one Triton."""
