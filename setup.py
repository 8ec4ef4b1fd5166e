"""Builds the kernels with ninja. They do not link against torch, so they outlive a torch upgrade."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
from ninja import BIN_DIR, ninja_syntax
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CSRC = Path(__file__).resolve().parent / "csrc"
FLAGS = ["-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-Wno-psabi"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]

# In the order of linking. Where several objects hold the same inline function the linker keeps the first,
# which must be the one that asks least of the CPU.
INSTRUCTION_SETS: dict[str, list[str]] = {"portable": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    INSTRUCTION_SETS |= {"avx2": [*AVX2, "-DMF_AVX2"], "avx512": [*AVX512, "-DMF_AVX512"]}

if sys.platform == "darwin":  # OpenMP's symbols come from the runtime that torch has loaded
    OPENMP, LINK = ["-Xpreprocessor", "-fopenmp"], ["-bundle", "-undefined", "dynamic_lookup"]
else:
    OPENMP, LINK = ["-fopenmp"], ["-shared", "-fopenmp"]


def find_compiler() -> list[str] | None:
    """The command of a compiler like GCC, or None if there is none."""
    if sys.platform == "win32":
        return None
    named = shlex.split(os.environ.get("CXX", ""))
    candidates = [named] if named else [["c++"], ["g++"], ["clang++"]]
    return next((command for command in candidates if shutil.which(command[0])), None)


COMPILER = find_compiler()


class BuildWithNinja(build_ext):
    def build_extension(self, ext: Extension) -> None:
        extra = shlex.split(os.environ.get("CXXFLAGS", ""))
        includes = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
        objects = {"bindings.o": ("bindings.cpp", includes)}
        for name, flags in INSTRUCTION_SETS.items():
            objects[f"{name}.o"] = ("cpu/kernels.cpp", [f"-DMF_ISA={name}", *flags, *OPENMP])

        def words(arguments: list[str]) -> str:
            return ninja_syntax.escape(shlex.join(arguments))

        folder = Path(self.build_temp)
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "build.ninja").open("w", encoding="utf-8") as file:
            ninja = ninja_syntax.Writer(file, width=10_000)
            ninja.variable("cxx", words([*(COMPILER or []), *FLAGS, *extra]))
            ninja.rule("compile", "$cxx $flags -MMD -MF $out.d -c $in -o $out", depfile="$out.d", deps="gcc")
            ninja.rule("link", f"$cxx $in {words(LINK + shlex.split(os.environ.get('LDFLAGS', '')))} -o $out")
            for name, (source, flags) in objects.items():
                ninja.build(name, "compile", str(CSRC / source), variables={"flags": words(flags)})
            ninja.build("kernels.so", "link", list(objects))
        subprocess.run([shutil.which("ninja", path=BIN_DIR) or "ninja", "-C", folder], check=True)

        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(folder / "kernels.so", target)


if COMPILER is None:
    print("masking-fast: no C++ compiler found; installing the reference back end only", file=sys.stderr)

setup(
    ext_modules=[Extension("masking_fast._kernels", [])] if COMPILER else [],
    cmdclass={"build_ext": BuildWithNinja},
)
