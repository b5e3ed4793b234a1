"""The accuracy checks, which compare a candidate's outputs with the FP32 reference."""
