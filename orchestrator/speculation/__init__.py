"""The round, the acceptance rules and the planner."""
