"""What builds on logged episodes: recording them, planning from them, and judging a policy by them."""
