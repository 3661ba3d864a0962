"""`diagnose` and `connectivity`."""
