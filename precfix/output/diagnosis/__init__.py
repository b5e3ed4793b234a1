"""Name the cause of wrong outputs: in the model, or in the user's buffers."""
