"""Observing a script's own gradient calls, while its compiled programs stay exactly as they are.

`hooks` records each differentiated function as JAX traces it, and leaves a tap on the result. In eager
code the tap hands the values over at once. Under jit it is a marker that compiles to nothing: `compiled`
sees the compiled step being called, and has `replay` compute the tap's values on the side.
"""
