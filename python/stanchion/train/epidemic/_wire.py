"""The one gRPC call, in raw bytes.

A request is a round's number, and the milliseconds for which the peer may hold the call. A reply
is a round's number and a hash of the model's layout, then the parameters. All is little-endian.
"""

import struct

SERVICE, METHOD = "stanchion.epidemic.v1.Node", "Pull"
REQUEST = struct.Struct("<QI")
HEADER = struct.Struct("<Q32s")
BUSY = 0  # in place of the round: ask again. After the last round, one more number means "done".
MOST_MODEL_BYTES = 2**31 - 1 - HEADER.size  # gRPC's limit

NO_COMPRESSION = ("grpc.compression_enabled_algorithms_bitset", 1)
