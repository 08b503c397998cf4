"""The HTTP front: a thin layer over the same service that answers gRPC."""
