"""The steps of each command, from files in to files out."""
