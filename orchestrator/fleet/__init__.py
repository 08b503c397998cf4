"""The targets and drafts: discovery, health, versions and failover."""
