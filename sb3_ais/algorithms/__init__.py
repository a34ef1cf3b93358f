"""One rollout loop, one buffer and one update loop. Each algorithm adds only its objective."""
