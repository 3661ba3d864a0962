"""Observing a script's own gradient calls, while its compiled programs stay exactly as they are.

`hooks` records each differentiated function as JAX traces it, and leaves a tap on the result. In eager
code the tap hands the values over at once. Under jit it is a marker that compiles to nothing: `dispatch`
sees the compiled step being called, and `replay` computes the tap's values on the side.

`lineage` recognises updates. `survey` applies it to a jaxpr, and `updates` to the arrays between calls.
"""
