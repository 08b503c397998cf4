"""The round, the acceptance rules and the planner. Start with `loop.py`."""
