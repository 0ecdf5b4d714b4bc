"""How mlx-lm and mlx-vlm name a model's weights, and which of its settings they follow."""
