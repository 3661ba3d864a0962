"""Observing the gradient calls of a training script."""
