"""Back ends build and run candidates. They only measure; the search decides."""
