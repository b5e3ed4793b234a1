"""INT8 under a budget in points, beside other tools."""
