import runpy
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest

from stanchion.train.epidemic import Peer


@pytest.fixture(scope="session")
def app():
    return Path(__file__).with_name("sample_app.py")


@pytest.fixture(scope="session")
def build(app):
    return runpy.run_path(str(app))["build"]


@pytest.fixture
def make_peers():
    def make(count):
        with ExitStack() as stack:
            probes = [stack.enter_context(socket.socket()) for _ in range(count)]
            for probe in probes:
                probe.bind(("127.0.0.1", 0))
            return [Peer(f"n{k}", f"127.0.0.1:{p.getsockname()[1]}") for k, p in enumerate(probes)]

    return make
