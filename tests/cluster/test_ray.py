"""Runs `on_loopback.py` where there is no other network, since Ray probes for cloud metadata."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# With processes of its own too, so that none outlives the test.
ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
]


def test_a_cluster_of_two_nodes():
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("no network namespace can be made")
    inner = [sys.executable, "-m", "pytest", Path(__file__).with_name("on_loopback.py")]
    inner += ["-q", "--tb=short", "-p", "no:cacheprovider"]
    environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "OMP_NUM_THREADS": "1"}
    # The shell stays as the first process, which must reap the workers that are killed.
    command = [*ISOLATED, "sh", "-c", '"$@"; exit $?', "sh", *inner]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1200)
    assert result.returncode == 0, result.stdout + result.stderr
