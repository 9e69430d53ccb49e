"""Takes LAYOUT SIZE FAULT=ADDRESS ..., and answers pulls wrongly until stdin closes."""

import hashlib
import struct
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import numpy as np


def answer(fault, request, _):
    layout, size = bytes.fromhex(sys.argv[1]), int(sys.argv[2])
    number, _ = struct.unpack("<QI", request)
    if fault == "stalled":
        time.sleep(3)
    number = {"busy": 0, "ahead": number + 2, "future": 2**60}.get(fault, number)
    layout = hashlib.sha256().digest() if fault == "other_model" else layout
    size = {"oversized": 10**6, "short": size - 1}.get(fault, size)
    values = np.full(size, np.nan if fault == "nan" else 3e38, "<f4")
    return b"?" if fault == "garbage" else struct.pack("<Q", number) + layout + values.tobytes()


if __name__ == "__main__":
    servers = []
    for argument in sys.argv[3:]:
        fault, address = argument.split("=")
        call = {"Pull": grpc.unary_unary_rpc_method_handler(partial(answer, fault))}
        handler = grpc.method_handlers_generic_handler("stanchion.epidemic.v1.Node", call)
        servers.append(grpc.server(ThreadPoolExecutor(8), [handler]))
        servers[-1].add_insecure_port(address)
        servers[-1].start()
    print("ready", flush=True)
    sys.stdin.read()
