"""Load a model, and bring it into the one FP32 form that plans refer to."""
