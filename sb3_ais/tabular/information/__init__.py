"""Summaries of the history: the belief, the other exact information states, and finite memories."""
