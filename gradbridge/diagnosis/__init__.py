"""`diagnose` and `connectivity`: examining one call of a loss."""
