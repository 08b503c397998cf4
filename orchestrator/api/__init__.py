"""What clients call: the gRPC service, and HTTP as a translation to it."""
