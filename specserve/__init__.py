"""What the three services share, and what users import."""

__version__ = "0.5.0"
