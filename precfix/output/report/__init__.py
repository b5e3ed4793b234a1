"""Present results in the terminal, as JSON and as an HTML report."""
