"""The few operations that a model needs, provided once for each kind of device."""
