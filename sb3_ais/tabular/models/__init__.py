"""Finite models: their arrays and checks, the built-in tasks, and their simulation."""
