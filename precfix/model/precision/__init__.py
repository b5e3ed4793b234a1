"""Which tensors take a node's precision, and how scales pass through it."""
