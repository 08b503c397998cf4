"""Tensor parallelism: one replica as several processes, each with a share of every layer."""
