"""Which tensors take a node's precision, how scales pass through it, and how it is fused."""
