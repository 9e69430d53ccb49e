"""Training without a server, among peers of which some may send anything (RPEL)."""

from stanchion.train.epidemic._join import join
from stanchion.train.epidemic._launch import Trained, launch
from stanchion.train.epidemic._node import Node, Round
from stanchion.train.epidemic._peers import Peer, index_of, keygen, read_peers
from stanchion.train.epidemic._plan import Plan, plan
from stanchion.train.epidemic._shards import dirichlet_shards
from stanchion.train.epidemic._simulation import simulate

__all__ = [
    "Node",
    "Peer",
    "Plan",
    "Round",
    "Trained",
    "dirichlet_shards",
    "index_of",
    "join",
    "keygen",
    "launch",
    "plan",
    "read_peers",
    "simulate",
]
