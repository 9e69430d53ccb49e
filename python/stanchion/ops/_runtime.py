"""Settings of the CPU kernels' shared runtime."""

from stanchion import _cpu
from stanchion._options import check_integer

MAX_THREADS = 1024


def set_num_threads(count: int) -> None:
    """Set how many threads the CPU kernels use in this process. Results do not depend on it."""
    _cpu.set_num_threads(check_integer("count", count, 1, MAX_THREADS))


def get_num_threads() -> int:
    """The CPU kernels' thread count: by default, the CPUs that this process may run on."""
    return _cpu.num_threads()


def instruction_set() -> str:
    """The vector instructions in use: "avx512", "avx2", "sse2", "neon" or "generic".

    The best that the CPU has, unless the STANCHION_SIMD environment variable names another.
    """
    return _cpu.instruction_set()
