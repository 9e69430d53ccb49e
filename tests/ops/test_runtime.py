import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from stanchion import ops
from tests.ops import properties

X86_SETS = ["sse2", "avx2", "avx512"]


@pytest.fixture
def clouds():
    rng = np.random.default_rng(0)
    return [rng.normal(size=(rng.integers(20, 60), 24)).astype(np.float32) for _ in range(16)]


@pytest.fixture(autouse=True)
def restore_threads():
    count = ops.get_num_threads()
    yield
    ops.set_num_threads(count)


def run_python(source, **environment):
    command = [sys.executable, "-c", textwrap.dedent(source)]
    env = {**os.environ, **environment}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)


def test_any_thread_count_gives_the_same_bits(clouds):
    results = set()
    for count in [1, 2, 7, 3]:
        ops.set_num_threads(count)
        assert ops.get_num_threads() == count
        results.add(ops.wasserstein_matrix(clouds).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (1.5, TypeError)])
def test_bad_thread_count(count, error):
    with pytest.raises(error, match="count must be"):
        ops.set_num_threads(count)


@pytest.mark.parametrize("kernel", properties.KERNELS)
def test_properties_hold_with_any_threads(kernel):
    properties.check(kernel)


def test_a_child_that_is_forked_during_calls_has_working_kernels():
    result = run_python("""
        import os, threading, time, numpy as np
        from stanchion import ops
        from tests.ops.properties import KERNELS, result
        ops.set_num_threads(3)
        def results():
            return [result(kernel, seed) for kernel in KERNELS for seed in range(3)]
        expected = results()
        clouds = np.random.default_rng(0).normal(size=(300, 500, 2))
        threading.Thread(target=ops.wasserstein_matrix, args=[clouds], daemon=True).start()
        time.sleep(0.1)
        if os.fork() == 0:
            os._exit(results() != expected)
        print(os.wait()[1])
    """)
    assert result.stdout == "0\n", result.stderr


LONG_CALLS = {
    "procrustes": "ops.procrustes(*rng.random((2, 60_000, 16, 16), np.float32))",
    "gittins": "ops.gittins_index(rng.random((2000, 4000)), rng.random((2000, 400)))",
    "aggregate": "ops.robust_aggregate(rng.random((1000, 20_000), np.float32), faulty=100)",
    "simulator": "simulate(Trace(np.arange(10**6), *rng.integers(1, 999, (2, 10**6))), "
    "Hardware(step=(1e-3,) * 7, kv_tokens=9999), policy='fcfs')",
}


@pytest.mark.parametrize("kernel", LONG_CALLS)
def test_ctrl_c_is_heard_inside_the_kernel(kernel):
    # A kernel that did not listen would let at most one signal be handled, as it returns.
    result = run_python(f"""
        import signal, sys, numpy as np
        from stanchion import ops
        from stanchion.serve.scheduling import Hardware, Trace, simulate
        from tests.ops import properties
        rng, heard = np.random.default_rng(0), None

        def watch(frame, event, function):
            global heard
            if event.startswith("c_") and function.__module__ == "stanchion._cpu":
                heard = 0 if event == "c_call" else None

        def handle(*_):
            global heard
            if heard is not None and (heard := heard + 1) == 3:
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, handle)
        signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
        ops.set_num_threads(1)
        sys.setprofile(watch)
        try:
            {LONG_CALLS[kernel]}
        except KeyboardInterrupt:
            sys.setprofile(None)
            properties.check(properties.{kernel}, range(2))
            print("stopped")
        signal.setitimer(signal.ITIMER_REAL, 0)
    """)
    assert result.stdout == "stopped\n", result.stderr


def test_ctrl_c_stops_a_long_call_and_leaves_the_pool_usable():
    # Uninterrupted, the call would outlast the subprocess's timeout by hours. The signal comes
    # from a Python thread, which can run only if the kernel has released the GIL.
    result = run_python(f"""
        import os, signal, threading, numpy as np
        from stanchion import ops
        signal.signal(signal.SIGINT, signal.default_int_handler)
        clouds = np.random.default_rng(0).normal(size=(300, 3000, 2))
        threading.Timer(0.5, os.kill, (os.getpid(), {signal.SIGINT.value})).start()
        try:
            ops.wasserstein_matrix(clouds)
        except KeyboardInterrupt:
            print(ops.wasserstein_matrix([[[0]], [[2]], [[5]]])[0])
    """)
    assert result.stdout == "[0. 2. 5.]\n"


@pytest.mark.parametrize("name", X86_SETS[:-1])
@pytest.mark.slow
def test_kernels_pass_on_older_instruction_sets(name):
    if ops.instruction_set() not in X86_SETS[X86_SETS.index(name) + 1 :]:
        pytest.skip(f"this CPU has nothing newer than {name}")
    folder = str(Path(__file__).parent)
    result = run_python(
        f"""
        import pytest
        from stanchion import ops
        assert ops.instruction_set() == {name!r}
        chosen = "not (runtime or reference or triton or cuda or tensors or pot or ctrl_c)"
        raise SystemExit(pytest.main([{folder!r}, "-q", "-p", "no:cacheprovider", "-k", chosen]))
        """,
        STANCHION_SIMD=name,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_an_unknown_instruction_set_is_refused():
    result = run_python("from stanchion import ops; ops.instruction_set()", STANCHION_SIMD="mmx")
    assert "ValueError: STANCHION_SIMD must be one of" in result.stderr


def test_the_process_exits_cleanly_while_a_daemon_thread_is_in_a_kernel():
    result = run_python("""
        import threading, time, numpy as np
        from stanchion import ops

        def work(size):
            clouds = np.random.default_rng(0).normal(size=(6, size, 2))
            while True:
                ops.wasserstein_matrix(clouds)

        for size in (30, 2000):
            threading.Thread(target=work, args=[size], daemon=True).start()
        time.sleep(0.3)
    """)
    assert (result.returncode, result.stderr) == (0, "")
