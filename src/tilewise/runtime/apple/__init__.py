"""Metal through PyTorch and MLX."""
