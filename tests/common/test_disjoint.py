import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from stanchion.common.disjoint import require_disjoint


@pytest.mark.parametrize(
    ("row", "twin", "other"),
    [
        ("a", np.str_("a"), "b"),
        ((torch.ones(2), 3), [np.ones(2), torch.tensor(3)], (torch.ones(2), 4)),
        (torch.eye(2).bfloat16()[:, 0], np.array([1.0, 0]), np.array([[1.0, 0]])),
        ({"x": [1], "y": 2}, {"y": 2, "x": [1]}, {"x": [2], "y": 1}),
        (pd.Series(["a"], [5]), ["a"], pd.Series(["b"], [5])),
        (Image.new("L", (2, 2), 1), Image.new("L", (2, 2), 1), Image.new("L", (2, 2), 2)),
    ],
)
def test_rows_are_compared_by_content(row, twin, other):
    require_disjoint({"first": [row, row], "second": [other]})
    with pytest.raises(ValueError, match=r"first\[0\] equals second\[1\]"):
        require_disjoint({"first": [row], "second": [other, twin]})


def test_objects_that_live_briefly_are_not_mistaken_for_each_other():
    require_disjoint({name: (object() for _ in range(9)) for name in "ab"})
    with pytest.raises(ValueError, match="a and b"):
        require_disjoint(dict.fromkeys("ab", (object(),)))
