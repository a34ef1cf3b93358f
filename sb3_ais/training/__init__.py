"""What turns an env into data, and data into gradient steps. Every algorithm shares it."""
