"""Runs a model for the draft or the target: one cache, one batcher, one sampler."""
