"""What the full-precision model does on the samples, and what follows from that."""
