"""The candidates of a round, from any proposer, each with its chance of being kept."""
