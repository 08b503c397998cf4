"""Quantised weights: what every format yields, and the one layout that every device runs."""
