"""JAX-style RL post-training for language models, on `torch.compile`."""
