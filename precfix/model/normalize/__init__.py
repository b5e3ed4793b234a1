"""Load a model, and convert it to the normalised FP32 form that plans refer to."""
