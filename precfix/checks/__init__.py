"""What counts as correct: hold a candidate's outputs against the reference, and grade them."""
