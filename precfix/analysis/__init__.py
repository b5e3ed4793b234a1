"""What the full-precision model does on the samples, and how a candidate compares."""
