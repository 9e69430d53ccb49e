"""The CUDA kernels' device code, with a host thread for each thread of a block."""

import platform
import subprocess
import sys

import pytest

from tests.gpu import host_build
from tests.gpu.host_build import COMPILER, ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it preloads GCC's libraries")
RUNTIMES = {"thread": "libtsan.so", "address,undefined": "libasan.so"}


def run_under(sanitizer, bindings, folder):
    flags = "-O1", "-g", "-DWHOLE_BLOCKS", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"
    library = host_build.build(bindings, folder, *flags)
    runtime = subprocess.check_output(
        [COMPILER, f"-print-file-name={RUNTIMES[sanitizer]}"], text=True
    )
    environment = {
        "LD_PRELOAD": runtime.strip(),
        "OPENBLAS_NUM_THREADS": "1",
        "ASAN_OPTIONS": "detect_leaks=0",
        "TSAN_OPTIONS": "halt_on_error=1",
    }
    # Older sanitizers cannot place their shadow memory among fully random addresses.
    command = ["setarch", platform.machine(), "-R", "env", *map("=".join, environment.items())]
    command += [sys.executable, "-m", "tests.gpu.whole_blocks", library]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("sanitizer", RUNTIMES)
def test_whole_blocks_are_right_and_clean(sanitizer, host_bindings, tmp_path):
    result = run_under(sanitizer, host_bindings, tmp_path)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_missing_barrier_would_be_caught(host_bindings, tmp_path):
    source = (ROOT / "kernels/cuda/wasserstein.hpp").read_text()
    (tmp_path / "wasserstein.hpp").write_text("".join(source.rsplit("team_.sync();", 1)))
    assert "ThreadSanitizer: data race" in run_under("thread", host_bindings, tmp_path).stderr
