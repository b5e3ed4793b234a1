"""Compute the parts of a plan (scales, constants, rounded weights, placement), and apply it."""
