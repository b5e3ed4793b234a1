"""Collect each tensor's statistics from the samples, and estimate its range on other inputs."""
