"""The words of findings."""
