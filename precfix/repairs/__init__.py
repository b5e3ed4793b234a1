"""The repairs, one module a kind, and the conversion that applies a plan to a model."""
