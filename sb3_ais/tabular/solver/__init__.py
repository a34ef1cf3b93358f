"""The point-based solver, which bounds a POMDP's optimal value from both sides."""
