"""Turning a running forward pass into the neutral graph."""
