"""Observing a training script's own gradient calls."""
