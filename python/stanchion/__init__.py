"""Audit, repair, serve and train ML models."""

from stanchion.common.chat import ChatServer

__all__ = ["ChatServer"]
