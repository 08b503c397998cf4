"""Runs the speculation loop between clients, drafts and targets. It never imports torch."""
