"""The theano backend."""
