"""Compiles CUDA sources against the shim, and says what a process needs to run the result."""

import fcntl
import os
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pybind11
from ninja import BIN_DIR, ninja_syntax

SHIM = Path(__file__).resolve().parent
ROOT = SHIM.parents[3]
KERNELS = ROOT / "csrc" / "cuda"
FOLDER = ROOT / "build" / "cuda_shim"

COMPILER = ["g++", "-std=c++20", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-DMF_EMULATED"]
INCLUDES = [
    f"-I{folder}" for folder in (SHIM, KERNELS, pybind11.get_include(), sysconfig.get_path("include"))
]
SANITIZERS = {
    "address": ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
    "thread": ["-O1", "-g1", "-fsanitize=thread"],
}
_EXTRA = shlex.split(os.environ.get("CXXFLAGS", ""))
_RUNTIMES = {"address": "libasan.so", "thread": "libtsan.so"}
# Torch is not instrumented, so its threads would seem to race wherever they call memcpy.
OPTIONS = {
    "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
    "TSAN_OPTIONS": "halt_on_error=1:ignore_interceptors_accesses=1",
}
_UNWATCHED = {"scheduler.o": (SHIM / "scheduler.cpp", ["-O2"]), "bindings.o": (KERNELS / "bindings.cpp", [])}


def extension(sanitizer: str, replacement: Path | None = None) -> Path:
    """A folder with the module `_cuda`. A `replacement` stands in for the kernel file of its name."""
    sources = {source.name: source for source in sorted(KERNELS.glob("*.cu"))}
    folder = FOLDER / sanitizer
    if replacement:
        sources[replacement.name], folder = replacement, replacement.parent
    _link(folder / "_cuda.so", sanitizer, list(sources.values()), ["scheduler.o", "bindings.o"], ["-shared"])
    return folder


def program(sanitizer: str, source: Path) -> Path:
    target = FOLDER / sanitizer / source.stem
    _link(target, sanitizer, [source], ["scheduler.o"], [])
    return target


def environment(sanitizer: str) -> dict[str, str]:
    """For a Python that is to import an `extension`. The C++ library must be there for exceptions to work."""
    libraries = [
        subprocess.check_output([COMPILER[0], f"-print-file-name={name}"], text=True).strip()
        for name in (_RUNTIMES[sanitizer], "libstdc++.so")
    ]
    return os.environ | OPTIONS | {"LD_PRELOAD": " ".join(libraries)}


def _link(target: Path, sanitizer: str, sources: list[Path], unwatched: list[str], flags: list[str]) -> None:
    objects = {name: _UNWATCHED[name] for name in unwatched}
    for source in sources:
        folder = sanitizer if source.parent == KERNELS else target.parent
        objects[f"{folder}/{source.stem}.o"] = source, ["-x", "c++", *SANITIZERS[sanitizer], *_EXTRA]

    def words(arguments: list[str]) -> str:
        return ninja_syntax.escape(shlex.join(arguments))

    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / "build.ninja").open("a", encoding="utf-8") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # tests may run side by side, and they share the objects
        file.truncate(0)
        ninja = ninja_syntax.Writer(file, width=10_000)
        command = f"{words([*COMPILER, *INCLUDES])} $flags -MMD -MF $out.d -c $in -o $out"
        ninja.rule("compile", command, depfile="$out.d", deps="gcc")
        ninja.rule("link", f"{words([*COMPILER, *SANITIZERS[sanitizer], *flags])} $in -o $out")
        for name, (source, own) in objects.items():
            ninja.build(name, "compile", str(source), variables={"flags": words(own)})
        ninja.build(str(target), "link", list(objects))
        file.flush()
        subprocess.run([shutil.which("ninja", path=BIN_DIR) or "ninja", "--quiet"], cwd=FOLDER, check=True)
