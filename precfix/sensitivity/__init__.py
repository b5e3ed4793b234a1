"""The error model: one backward pass gives each rounding's share of the outputs' squared error."""
