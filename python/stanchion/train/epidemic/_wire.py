"""The one gRPC call, in raw bytes.

A request is a round's number, and the milliseconds for which the peer may hold the call. A reply
is a round's number and a hash of what the nodes must agree on, then the parameters. All is
little-endian.
"""

import hashlib
import struct

SERVICE, METHOD = "stanchion.epidemic.v1.Node", "Pull"
REQUEST = struct.Struct("<QI")
HEADER = struct.Struct("<Q32s")
# In place of the round, these two mean "ask again". The number after the last round means "done".
STEPPING, WAITING = 0, 2**64 - 1
MOST_MODEL_BYTES = 2**31 - 1 - HEADER.size  # gRPC's limit

NO_COMPRESSION = ("grpc.compression_enabled_algorithms_bitset", 1)


def agreement(layout: bytes, rounds: int) -> bytes:
    return hashlib.sha256(layout + struct.pack("<Q", rounds)).digest()
