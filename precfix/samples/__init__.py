"""Read, validate and store the input samples that a model is repaired on."""
