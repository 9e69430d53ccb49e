"""Methods that train models."""
