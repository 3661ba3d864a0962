"""Tools for the gradients themselves, alike in every framework."""
