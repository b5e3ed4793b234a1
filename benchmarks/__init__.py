"""Compare precfix with other mixed-precision converters on real models."""
