"""Audit, repair, serve and train ML models."""

from stanchion.common.chat import ChatServer
from stanchion.common.cluster import Cluster

__all__ = ["ChatServer", "Cluster"]
