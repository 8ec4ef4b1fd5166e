"""Reads the machine code and the resources of the kernels in a cubin, an object or a shared library."""

import os
import re
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

_RESOURCES = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+) LOCAL:(\d+)")
_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)\s*([^;]*);", re.MULTILINE)


class Instruction(NamedTuple):
    address: int
    opcode: str  # with its modifiers, as in LDG.E.128.CONSTANT
    operands: str

    def is_a(self, name: str, *modifiers: str) -> bool:
        own, *present = self.opcode.split(".")
        return own == name and set(modifiers) <= set(present)


def count(instructions: list[Instruction], name: str, *modifiers: str) -> int:
    """`count(loop, "LDG", "128")` is the number of 128-bit global loads."""
    return sum(instruction.is_a(name, *modifiers) for instruction in instructions)


class Kernel(NamedTuple):
    name: str  # mangled
    registers: int
    stack: int  # bytes for each thread: spills, indexed arrays and the arguments of printf
    shared: int  # static bytes
    local: int
    instructions: list[Instruction]

    def loops(self) -> list[list[Instruction]]:
        """The instructions that each backward branch spans, shortest first."""
        spans = [
            (int(branch.operands.split()[-1], 16), branch.address)
            for branch in self.instructions
            if branch.is_a("BRA")
        ]
        bodies = (
            [i for i in self.instructions if top <= i.address <= end] for top, end in spans if top < end
        )
        return sorted(bodies, key=len)


def cuobjdump() -> str | None:
    """The toolkit's, or else the one in Triton's package."""
    folders = [os.environ.get("PATH", "")]
    if (triton := find_spec("triton")) and triton.origin:
        folders.append(str(Path(triton.origin).parent / "backends" / "nvidia" / "bin"))
    return shutil.which("cuobjdump", path=os.pathsep.join(folders))


def architectures(path: Path, *, ptx: bool = False) -> set[str]:
    """Those that a library or an object holds machine code for, or PTX."""
    return set(re.findall(r"\.(sm_\w+)\.(?:cubin|ptx)", _dump(path, "-lptx" if ptx else "-lelf")))


def kernels(path: Path, architecture: str | None = None, *, code: bool = True) -> list[Kernel]:
    """A file for several architectures needs one named, such as "sm_90". Reading the `code` is slow."""
    only = ["-arch", architecture] if architecture else []
    usage = {name: map(int, rest) for name, *rest in _RESOURCES.findall(_dump(path, "-res-usage", *only))}
    if not code:
        return [Kernel(name, *resources, []) for name, resources in usage.items()]
    found = []
    for listing in _dump(path, "-sass", *only).split("Function : ")[1:]:
        name = listing.split(maxsplit=1)[0]
        lines = [Instruction(int(at, 16), *rest) for at, *rest in _INSTRUCTION.findall(listing)]
        found.append(Kernel(name, *usage[name], lines))
    return found


def _dump(path: Path, *options: str) -> str:
    tool = cuobjdump()
    if tool is None:
        raise FileNotFoundError("cuobjdump is neither on the PATH nor in Triton's package")
    search = os.pathsep.join([str(Path(tool).parent), os.environ.get("PATH", "")])  # it runs nvdisasm
    command, environment = [tool, *options, str(path)], os.environ | {"PATH": search}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
