"""Heads: small networks that are trained on one target, and draft from its hidden states."""
