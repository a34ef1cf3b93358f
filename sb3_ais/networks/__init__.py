"""Observation encoders, memories, the recurrent extractor, prediction heads and the policy."""
