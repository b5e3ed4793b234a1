"""Find the cause of wrong outputs, either in the model or in the user's buffers."""
