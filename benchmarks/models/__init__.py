"""Load each benchmark network and make real inputs for it."""
