"""One loss, examined on request."""
