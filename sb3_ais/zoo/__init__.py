"""The RL Zoo: registering the algorithms, launching its scripts, search spaces, and baselines on equal terms."""
