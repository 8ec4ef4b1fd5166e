"""Starts pytest on the emulated CUDA back end."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from . import build

TESTS = build.ROOT / "tests"


def start(sanitizer: str, extension: Path, arguments: Sequence[str], output: IO[str]) -> subprocess.Popen:
    # A sanitizer writes its report and ends the process, so pytest must not hold back what it writes.
    options = (
        "-p",
        "backends.gpu.cuda_shim.plugin",
        "-p",
        "no:cacheprovider",
        "--capture=sys",
        "--backend=cuda",
    )
    environment = build.environment(sanitizer) | {
        "CUDA_SHIM_EXTENSION": str(extension),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")])),
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "pytest", *options, *arguments]
    return subprocess.Popen(command, cwd=build.ROOT, env=environment, stdout=output, stderr=subprocess.STDOUT)
