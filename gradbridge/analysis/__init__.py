"""Pure functions from what a backend observed to verdicts and findings."""
