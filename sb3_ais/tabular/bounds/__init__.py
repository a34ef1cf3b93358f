"""What an approximate information state can lose: metrics, errors, and the approximations that they bound."""
