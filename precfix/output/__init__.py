"""What a command hands over: the diagnosis, the reports, and the files for the board."""
