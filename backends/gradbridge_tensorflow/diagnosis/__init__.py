"""The experiments that `diagnose` runs."""
