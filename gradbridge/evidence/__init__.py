"""What a backend hands over. None of it holds a tensor."""
