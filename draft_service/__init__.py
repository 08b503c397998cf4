"""The Draft service: proposes what the target will say."""
