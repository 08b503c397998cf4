"""What all three services must agree on: settings, proposals, noise and limits."""
