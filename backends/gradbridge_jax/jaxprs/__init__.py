"""Handling what JAX is made of: equations, pytrees and meshes."""
