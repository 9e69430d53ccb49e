"""Audit, repair, serve and train ML models."""

from stanchion.common.cluster import Cluster
from stanchion.common.lm.messages import Reply, Request, Sampling
from stanchion.common.lm.server import ChatServer
from stanchion.common.statistics import Estimate

__all__ = ["ChatServer", "Cluster", "Estimate", "Reply", "Request", "Sampling"]
