"""Running a sweep from the YAMLs, and summarising and drawing its results."""
