"""From TensorFlow's operations, eager or in a graph, to the neutral graph and its values."""
