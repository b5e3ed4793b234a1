"""Read, check and hold the inputs that a model is repaired on."""
