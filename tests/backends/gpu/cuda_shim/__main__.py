"""Runs the conformance suite on the emulated CUDA kernels, under each sanitizer, side by side.

    python -m tests.backends.gpu.cuda_shim [--sanitizer address|thread] [--all] [--large] [pytest's arguments]

`--large` adds the tests of that mark. CXXFLAGS is honoured.

The shim catches stray and misaligned accesses, races, missing fences, divergent barriers, unset shared memory
and copies that nobody waited for. It misses an overrun from one part of a buffer into the next. It runs one
block at a time, so a split row always takes the path of a block that gave up waiting.
"""

import argparse
import sys
from contextlib import ExitStack
from tempfile import TemporaryFile

from . import build, suite

EVERYTHING = ["tests/backends/conformance", "tests/backends/gpu/test_cuda_kernels.py"]
# These take most of the thread sanitizer's time, on paths that other tests take too.
SLOW_FOR_THREADS = [
    "tests/backends/conformance/test_autograd.py",
    "tests/backends/conformance/test_properties.py",
    "tests/backends/conformance/test_unusual_gradients.py",
    "tests/backends/conformance/test_gpu_launches.py",
    "tests/backends/conformance/test_structure.py::test_transition_structure_shapes[cuda-one-wide-row]",
]


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("--sanitizer", choices=build.SANITIZERS, help="address includes undefined behaviour")
    parser.add_argument("--all", action="store_true", help="leave nothing out under the thread sanitizer")
    options, arguments = parser.parse_known_args()
    sanitizers = [options.sanitizer] if options.sanitizer else list(build.SANITIZERS)
    arguments = ["-o", f"testpaths={' '.join(EVERYTHING)}", *arguments]
    left_out = {} if options.all else {"thread": [f"--deselect={test}" for test in SLOW_FOR_THREADS]}

    extensions = {name: build.extension(name) for name in sanitizers}
    with ExitStack() as stack:
        outputs = [sys.stdout, *(stack.enter_context(TemporaryFile("w+")) for _ in sanitizers[1:])]
        runs = [
            stack.enter_context(
                suite.start(name, extensions[name], arguments + left_out.get(name, []), output)
            )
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
