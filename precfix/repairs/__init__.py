"""Make a plan's parts (scales, constants, rounded weights, placement), and apply a plan."""
