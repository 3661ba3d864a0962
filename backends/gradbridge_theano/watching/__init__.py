"""`watch`: a call of `grad` shows the structure, and a call of a function that computes it is a step."""
