"""Read the labels of pictures, and score a model's outputs against them."""
