"""Builds the kernels with ninja. They do not link against torch, so they outlive a torch upgrade.

CXX, CXXFLAGS and LDFLAGS are honoured, and CXX=none builds nothing. The CUDA kernels are built where there is
an nvcc:

    MASKING_FAST_CUDA=0                 leaves them out
    MASKING_FAST_CUDA_ARCHS="80 90"     their compute capabilities; the highest is also kept as PTX
    NVCC, NVCCFLAGS                     the compiler, by default from the PATH or CUDA_HOME, and more flags
"""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

import pybind11
from ninja import BIN_DIR, ninja_syntax
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, OptionError

CSRC = Path(__file__).resolve().parent / "csrc"
FLAGS = ["-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-Wno-psabi"]
# Quotients are good to two units in the last place. Exact ones call a subroutine wherever a number is tiny.
NVCC_FLAGS = ["-std=c++17", "-O2", "--prec-div=false", "--threads=0", "-Xcompiler=-fPIC,-fvisibility=hidden"]
PYTHON = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]

# In the order of linking. Where several objects hold the same inline function the linker keeps the first,
# which must be the one that asks least of the CPU.
INSTRUCTION_SETS: dict[str, list[str]] = {"portable": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    INSTRUCTION_SETS |= {"avx2": [*AVX2, "-DMF_AVX2"], "avx512": [*AVX512, "-DMF_AVX512"]}

# OpenMP's symbols come from the runtime that torch has loaded, which on Linux has the name of GCC's.
if sys.platform == "darwin":
    LINK = ["-bundle", "-undefined", "dynamic_lookup"]
else:
    LINK = ["-shared", "-lgomp", "-pthread"]


def setting(name: str) -> list[str]:
    return shlex.split(os.environ.get(name, ""))


def find(variable: str, *usual: str) -> list[str] | None:
    """The command that a variable names or, where it is not set, the first of the usual ones that exists."""
    candidates = [named] if (named := setting(variable)) else [[name] for name in usual]
    return next((command for command in candidates if shutil.which(command[0])), None)


def find_nvcc() -> list[str] | None:
    if sys.platform != "linux" or os.environ.get("MASKING_FAST_CUDA") == "0":
        return None
    return find("NVCC", "nvcc", os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin", "nvcc"))


COMPILER = None if sys.platform == "win32" else find("CXX", "c++", "g++", "clang++")
NVCC = find_nvcc() if COMPILER else None
CXX = [*(COMPILER or []), *FLAGS, *setting("CXXFLAGS")]


class Recipe(NamedTuple):
    objects: dict[str, tuple[Path, list[str]]]  # each one's source, and the command that compiles it
    link: list[str]
    advice: str  # for when it fails


def cpu_recipe() -> Recipe:
    objects = {"bindings.o": (CSRC / "bindings.cpp", [*CXX, *PYTHON])}
    for name, flags in INSTRUCTION_SETS.items():
        objects[f"{name}.o"] = (CSRC / "cpu" / "kernels.cpp", [*CXX, f"-DMF_ISA={name}", *flags])
    advice = "it needs C++17 and Python's headers. Set CXX=none to install the slower reference alone"
    return Recipe(objects, LINK, advice)


def cuda_recipe() -> Recipe:
    host = [f"-ccbin={COMPILER[0]}"] if len(setting("CXX")) == 1 else []
    nvcc = [*NVCC, *NVCC_FLAGS, *host, *cuda_targets(), *setting("NVCCFLAGS")]
    objects = {f"{source.stem}.o": (source, nvcc) for source in sorted(CSRC.glob("cuda/*.cu"))}
    objects["bindings.o"] = (CSRC / "cuda" / "bindings.cpp", [*CXX, *PYTHON])
    # The runtime is linked in and hidden, so that it and torch's, of whatever version, never meet.
    runtime = [*cuda_library_flags(), "-lcudart_static", "-ldl", "-lrt", "-pthread"]
    advice = "set MASKING_FAST_CUDA=0 to install without it, and Triton will serve the GPU"
    return Recipe(objects, ["-shared", *runtime, "-Wl,--exclude-libs,ALL"], advice)


def default_targets() -> str:
    """From the T4 to Blackwell, less the last two if this nvcc is too old for them."""
    known = subprocess.run([*NVCC, "--list-gpu-code"], capture_output=True, text=True).stdout.split()
    return " ".join(["75", "80", "90", *(name for name in ("sm_100", "sm_120") if name in known)])


def cuda_targets() -> list[str]:
    text = os.environ.get("MASKING_FAST_CUDA_ARCHS", "").strip() or default_targets()
    names = [name.removeprefix("sm_").replace(".", "") for name in re.split(r"[\s,;]+", text)]
    if not all(name.isdecimal() and int(name) >= 75 for name in names):
        raise OptionError(f"MASKING_FAST_CUDA_ARCHS must list capabilities from 75 up, got {text!r}")
    numbers = sorted(set(map(int, names)))
    flags = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in numbers]
    return [*flags, f"-gencode=arch=compute_{numbers[-1]},code=compute_{numbers[-1]}"]


def cuda_library_flags() -> list[str]:
    """nvcc may be a wrapper, so it is asked where its toolkit lies. One from pip has lib for lib64."""
    said = subprocess.run([*NVCC, "--dryrun", "-c", "any.cu"], capture_output=True, text=True).stderr
    known = dict(re.findall(r"^#\$ (\w+)=(.*)$", said, re.MULTILINE))
    return shlex.split(known.get("LIBRARIES", "")) + ([f"-L{known['TOP']}/lib"] if "TOP" in known else [])


RECIPES = {"masking_fast._kernels": cpu_recipe} if COMPILER else {}
if NVCC:
    RECIPES["masking_fast._cuda"] = cuda_recipe


class BuildWithNinja(build_ext):
    def build_extensions(self) -> None:
        if not NVCC:  # A wheel takes all that an earlier build has left in the folder.
            Path(self.get_ext_fullpath("masking_fast._cuda")).unlink(missing_ok=True)
        super().build_extensions()

    def build_extension(self, ext: Extension) -> None:
        def words(arguments: list[str]) -> str:
            return ninja_syntax.escape(shlex.join(arguments))

        recipe = RECIPES[ext.name]()
        folder = Path(self.build_temp) / ext.name
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "build.ninja").open("w", encoding="utf-8") as file:
            ninja = ninja_syntax.Writer(file, width=10_000)
            ninja.rule("compile", "$compiler -MMD -MF $out.d -c $in -o $out", depfile="$out.d", deps="gcc")
            ninja.rule("link", f"{words(CXX)} $in {words(recipe.link + setting('LDFLAGS'))} -o $out")
            for name, (source, command) in recipe.objects.items():
                ninja.build(name, "compile", str(source), variables={"compiler": words(command)})
            ninja.build("kernels.so", "link", list(recipe.objects))
        if subprocess.run([shutil.which("ninja", path=BIN_DIR) or "ninja", "-C", folder]).returncode:
            raise CompileError(f"{ext.name} did not build; {recipe.advice}")

        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(folder / "kernels.so", target)


if COMPILER is None:
    print("masking-fast: no C++ compiler found; installing the reference back end only", file=sys.stderr)

setup(ext_modules=[Extension(name, []) for name in RECIPES], cmdclass={"build_ext": BuildWithNinja})
