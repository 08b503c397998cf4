"""What the three services share, and what users import."""

__version__ = "0.4.0"
