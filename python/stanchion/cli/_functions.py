"""A function of the user's, named on the command line."""

import pkgutil
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def load_function(option: str, name: str) -> Callable[..., Any]:
    source, _, function = name.rpartition(":")
    if not source or not function.isidentifier():
        raise ValueError(f"{option} must be FILE.py:FUNCTION or MODULE:FUNCTION, got {name!r}")
    is_file = source.endswith(".py")
    sys.path.insert(0, str((Path(source).parent if is_file else Path()).resolve()))
    names = runpy.run_path(source) if is_file else vars(pkgutil.resolve_name(source))
    if not callable(names.get(function)):
        raise ValueError(f"{source} has no function {function}")
    found: Callable[..., Any] = names[function]
    return found
