"""The shim catches faults in small kernels, and faults that are planted in the real ones."""

import os
import shutil
import subprocess
import sys
from functools import cache

import pytest
from backends.gpu.cuda_shim import build, suite

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="needs Linux and GCC"
)

RACE, OVERFLOW = "ThreadSanitizer: data race", "AddressSanitizer: heap-buffer-overflow"

# The sanitizer, and what must be said.
FAULTS = {
    "missing-barrier": ("thread", RACE),
    "shuffle-for-a-barrier": ("thread", RACE),
    "two-blocks-on-one-cell": ("thread", RACE),
    "missing-fence": ("thread", RACE),
    "past-shared-memory": ("address", OVERFLOW),
    "unset-shared-memory": ("address", "result nan"),
    "return-before-a-barrier": ("address", "others never reach"),
    "two-barriers-for-one": ("address", "different barriers"),
    "misaligned-vector": ("address", "misaligned"),
}

# The same, and then a piece of hard.cu with what takes its place.
PLANTED = {
    "race": ("thread", RACE, "group_.sync();", ""),
    "off-by-one": (
        "address",
        OVERFLOW,
        "logits_(pass, row, stretch_, group)",
        "logits_(pass, row, {stretch_.begin, stretch_.end + 1}, group)",
    ),
}


@cache
def small_kernels(sanitizer):
    return build.program(sanitizer, build.SHIM / "faults.cu")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught_and_its_cure_passes(fault):
    sanitizer, words = FAULTS[fault]
    sound, faulty = (
        subprocess.run(
            [small_kernels(sanitizer), fault, form],
            env=os.environ | build.OPTIONS,
            capture_output=True,
            text=True,
        )
        for form in ("sound", "faulty")
    )
    assert (sound.returncode, sound.stdout) == (0, "result 1\n"), sound.stderr
    assert words in faulty.stdout + faulty.stderr


@pytest.mark.parametrize("fault", PLANTED)
def test_the_conformance_suite_fails_on_a_planted_fault(fault, tmp_path):
    sanitizer, words, sound, faulty = PLANTED[fault]
    source = (build.KERNELS / "hard.cu").read_text(encoding="utf-8")
    assert source.count(sound) == 1
    planted = tmp_path / "hard.cu"
    planted.write_text(source.replace(sound, faulty), encoding="utf-8")

    extension, log = build.extension(sanitizer, planted), tmp_path / "log"
    with log.open("w") as output:
        status = suite.start(
            sanitizer, extension, ["-x", "tests/backends/conformance/test_shapes.py"], output
        ).wait()
    assert status != 0
    assert words in log.read_text()
    assert str(planted) in log.read_text()
