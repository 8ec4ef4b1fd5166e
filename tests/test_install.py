"""Installs into a folder outside the checkout, with the build tools of this environment and no network."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PROGRAM = """
import json, torch, masking_fast as mf
from masking_fast import backends
criterion = mf.MaskingLoss(mf.Mask.identity(4), learn=False)
losses = [criterion(torch.zeros(3, 4), torch.arange(3)).item() for _ in range(2)]
print(json.dumps({"file": mf.__file__, "losses": losses, "backend": backends.choose(torch.zeros(1))}))
"""


def python(*arguments, cwd, check=True, **environment):
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | {"MASKING_FAST_CUDA": "0", "CXXFLAGS": "-O0"} | environment
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def install(source, folder, **options):
    flags = "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"
    return python("-m", "pip", "install", *flags, "--target", folder, source, cwd=folder.parent, **options)


def use(folder):
    # With no site, the editable install cannot lend its kernels to this one.
    libraries = [path for path in sys.path if path.endswith("-packages")]
    done = python("-S", "-c", PROGRAM, cwd=folder, PYTHONPATH=os.pathsep.join(libraries))
    result = json.loads(done.stdout)
    assert Path(result["file"]).resolve().is_relative_to(folder.resolve())
    assert result["losses"] == pytest.approx([1.386294] * 2)
    return result["backend"], done.stderr


@pytest.fixture
def clone(tmp_path):
    folder = tmp_path / "a clone"
    for name in ("masking_fast", "csrc"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def test_a_wheel_built_from_the_sdist_runs_the_kernels(clone, tmp_path):
    python("-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", cwd=clone)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    install(wheel, tmp_path / "site")
    backend, said = use(tmp_path / "site")
    assert backend == "cpu"
    assert "reference back end" not in said

    package = tmp_path / "site" / "masking_fast"
    assert (package / "backends" / "gpu" / "table.csv").is_file()
    assert not list(package.glob("_cuda*"))
    with tarfile.open(next((tmp_path / "dist").glob("*.tar.gz"))) as sdist:
        packed = {name.partition("/")[2] for name in sdist.getnames()}
    assert {path.relative_to(clone).as_posix() for path in (clone / "csrc").rglob("*")} <= packed


def test_a_git_url_installs_with_no_compiler_and_says_so_once(clone, tmp_path):
    git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "all"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    install(f"git+{clone.as_uri()}", tmp_path / "site", CXX="no-such-compiler")
    backend, said = use(tmp_path / "site")
    assert backend == "reference"
    assert said.count("install a C++ compiler") == 1


def test_a_compiler_that_fails_stops_the_install(clone, tmp_path):
    done = install(clone, tmp_path / "site", check=False, CXXFLAGS="--no-such-flag")
    assert done.returncode != 0
    assert "no-such-flag" in done.stdout + done.stderr
    assert "CXX=none" in done.stdout + done.stderr
    assert not (tmp_path / "site" / "masking_fast").exists()


def extensions(clone, **environment):
    """The names of those that setup.py would build."""
    program = "import setuptools; setuptools.setup = lambda **x: print(*(e.name for e in x['ext_modules']))"
    program += "; import runpy; runpy.run_path('setup.py')"
    return python("-c", program, cwd=clone, **environment).stdout.split()


@pytest.fixture
def broken_nvcc(tmp_path):
    """The environment for a build that reaches an nvcc, which prints its arguments and fails."""
    if sys.platform != "linux":
        pytest.skip("the CUDA kernels are for Linux")
    tools = {"nvcc": 'echo "nvcc got $*"; exit 1', "c++": 'for last; do :; done; touch "$last"'}
    for name, script in tools.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    return {"MASKING_FAST_CUDA": "", "NVCC": str(tmp_path / "nvcc"), "CXX": str(tmp_path / "c++")}


def test_the_cuda_kernels_are_built_where_there_is_an_nvcc_unless_declined(clone, broken_nvcc):
    assert extensions(clone, **broken_nvcc) == ["masking_fast._kernels", "masking_fast._cuda"]
    for change in ({"MASKING_FAST_CUDA": "0"}, {"NVCC": "no-such-compiler"}):
        assert extensions(clone, **broken_nvcc | change) == ["masking_fast._kernels"]


def test_cuda_kernels_that_are_declined_are_not_left_from_an_earlier_build(clone, broken_nvcc):
    def built(**environment):
        python("setup.py", "build_ext", cwd=clone, **broken_nvcc | environment)
        return {path.name.partition(".")[0] for path in clone.glob("build/lib*/masking_fast/*.so")}

    assert built(NVCC=broken_nvcc["CXX"]) == {"_kernels", "_cuda"}
    assert built(MASKING_FAST_CUDA="0") == {"_kernels"}


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ("", {"sm_75", "sm_80", "sm_90", "compute_90"}),
        ("9.0", {"sm_90", "compute_90"}),
        ("sm_100,86", {"sm_86", "sm_100", "compute_100"}),
    ],
)
def test_an_nvcc_that_fails_stops_the_build_and_names_the_way_out(clone, broken_nvcc, chosen, expected):
    environment = broken_nvcc | {"MASKING_FAST_CUDA_ARCHS": chosen}
    done = python("setup.py", "build_ext", cwd=clone, check=False, **environment)
    assert done.returncode != 0
    assert "MASKING_FAST_CUDA=0" in done.stderr
    assert set(re.findall(r",code=(\w+)", done.stdout)) == expected


@pytest.mark.parametrize("chosen", ["70", "hopper"])
def test_an_architecture_that_cannot_be_built_is_named(clone, broken_nvcc, chosen):
    environment = broken_nvcc | {"MASKING_FAST_CUDA_ARCHS": chosen}
    done = python("setup.py", "build_ext", cwd=clone, check=False, **environment)
    assert done.returncode != 0
    assert f"MASKING_FAST_CUDA_ARCHS must list capabilities from 75 up, got '{chosen}'" in done.stderr
