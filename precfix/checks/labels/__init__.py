"""Read the labels of images, and score a model's outputs against them."""
