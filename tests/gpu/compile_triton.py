"""Compiles recorded launches for a chip that is not here: `python compile_triton.py ARCH < JSON`.

It is a program of its own, since a process that interprets kernels cannot compile them.
"""

import json
import re
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas


def main(architecture):
    target = GPUTarget("cuda", architecture, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
        )
    )
    for module, name, arguments, options in json.load(sys.stdin):
        values = [getattr(torch, a) if isinstance(a, str) else a for a in arguments]
        compiled = getattr(import_module(module), name).warmup(*values, grid=(1,), **options)
        found = {"name": name, "options": options, "shared": compiled.metadata.shared}
        found["has_tf32"] = "tf32" in compiled.asm["ptx"]
        found["shuffles"] = compiled.asm["ptx"].count("shfl.")
        print(json.dumps(found | assemble(compiled.asm["ptx"], architecture)), flush=True)


def assemble(ptx, architecture):
    chip = re.search(r"\.target (\w+)", ptx)[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [get_ptxas(architecture).path, "-v", f"-arch={chip}", "kernel.ptx"]
        report = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
    spilt, registers = re.search(r"(\d+) bytes spill st.*Used (\d+)", report.stderr, re.S).groups()
    return {"spilt": int(spilt), "registers": int(registers)}


if __name__ == "__main__":
    main(int(sys.argv[1]))
