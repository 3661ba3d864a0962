"""Judging hand-written gradient rules. Only `verifier` may be imported before NumPy is."""
