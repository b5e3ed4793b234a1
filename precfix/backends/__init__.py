"""Back ends, which build and run candidate models. They only measure, and the search decides."""
