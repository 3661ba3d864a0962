"""From JAX's equations to evidence: a graph with lines, and a flow."""
