"""Helpers for backends."""
