"""Methods for models in service."""
