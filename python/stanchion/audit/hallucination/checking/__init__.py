"""Checking a response against its context and its samples. Not a public Python API."""
