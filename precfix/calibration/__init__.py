"""Gather each tensor's statistics from the samples, and bound what no sample shows."""
