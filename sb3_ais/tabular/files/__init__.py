"""File formats of finite models."""
