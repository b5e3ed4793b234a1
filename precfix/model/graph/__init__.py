"""The immutable graph, its lazy weights, and the means to edit it."""
