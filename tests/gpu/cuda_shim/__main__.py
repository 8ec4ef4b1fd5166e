"""Runs the conformance suite on the emulated CUDA kernels, under each sanitizer, side by side.

usage: python -m tests.gpu.cuda_shim [--sanitizer address|thread] [pytest's arguments]
"""

import argparse
import sys
from contextlib import ExitStack
from tempfile import TemporaryFile

from . import build, suite

EVERYTHING = ["tests/conformance", "tests/gpu/test_cuda_kernels.py"]


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("--sanitizer", choices=build.SANITIZERS, help="address includes undefined behaviour")
    options, arguments = parser.parse_known_args()
    sanitizers = [options.sanitizer] if options.sanitizer else list(build.SANITIZERS)
    arguments = ["-o", f"testpaths={' '.join(EVERYTHING)}", *arguments]

    extensions = {name: build.extension(name) for name in sanitizers}
    with ExitStack() as stack:
        outputs = [sys.stdout, *(stack.enter_context(TemporaryFile("w+")) for _ in sanitizers[1:])]
        runs = [
            stack.enter_context(suite.start(name, extensions[name], arguments, output))
            for name, output in zip(sanitizers, outputs, strict=True)
        ]
        for name, output, run in zip(sanitizers, outputs, runs, strict=True):
            print(f"The CUDA kernels under the {name} sanitizer", flush=True)
            run.wait()
            if output is not sys.stdout:
                output.seek(0)
                print(output.read(), end="")
    return int(any(run.returncode for run in runs))


sys.exit(main())
