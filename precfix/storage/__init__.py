"""The files that precfix keeps: the output folder, plans and the cache."""
