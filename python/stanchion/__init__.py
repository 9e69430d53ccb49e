"""Audit, repair, serve and train ML models."""
