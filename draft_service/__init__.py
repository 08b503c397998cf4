"""The Draft service: guesses what the target will say."""
