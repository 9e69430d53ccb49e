import numpy as np
import pytest


@pytest.fixture(scope="session")
def make_pairs():
    """Unit rows with uneven variances, and the same rows turned and disturbed by `noise`."""

    def make(count, widths=(24, 24), *, noise=0.1, decay=0.88, seed=0):
        side, rng = max(widths), np.random.default_rng(seed)
        turn = np.linalg.qr(np.random.default_rng(99).normal(size=(side, side)))[0]
        new = rng.normal(size=(count, widths[0])) * decay ** np.arange(widths[0])
        new /= np.linalg.norm(new, axis=1, keepdims=True)
        old = new @ turn[: widths[0], : widths[1]]
        old += rng.normal(size=old.shape) * noise / widths[1] ** 0.5
        return new, old / np.linalg.norm(old, axis=1, keepdims=True)

    return make
