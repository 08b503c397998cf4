"""gRPC plumbing that the three services share."""
