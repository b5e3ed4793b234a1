"""The immutable model graph, its lazily computed weights, and the classes that edit it."""
