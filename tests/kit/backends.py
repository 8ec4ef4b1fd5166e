"""The back ends under test. A new one joins the whole conformance suite by one entry in `BACKENDS`."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

import masking_fast as mf
from masking_fast import backends

cpu = backends.KERNELS.get("cpu")  # None on an install with no compiler


@dataclass(frozen=True)
class Backend:
    name: str
    device: str = "cpu"
    instruction_set: str | None = None

    def __str__(self):
        return self.instruction_set or self.name

    @property
    def emulated(self):
        return self.name in backends.GPU_NAMES and self.device == "cpu"

    def why_unavailable(self):
        if self.instruction_set and self.instruction_set not in (cpu.instruction_sets() if cpu else ()):
            return f"no {self.instruction_set} kernels for this CPU"
        return None

    @contextmanager
    def forced(self):
        with ExitStack() as stack:
            stack.enter_context(mf.backend(self.name))
            if self.instruction_set:
                stack.enter_context(cpu.instruction_set(self.instruction_set))
            yield


def on_a_gpu_or_emulated(name):
    """The GPU back end, if it has something to run on. One that fails its self-check fails every test."""
    if backends.readiness.is_built(name):
        if backends.KERNELS[name].kernels.is_emulated():
            yield Backend(name)
        elif torch.cuda.is_available():
            yield Backend(name, "cuda")


BACKENDS = [
    Backend("reference"),
    Backend("cpu", instruction_set="avx512"),
    Backend("cpu", instruction_set="avx2"),
    Backend("cpu", instruction_set="portable"),
    *on_a_gpu_or_emulated("triton"),
    *on_a_gpu_or_emulated("cuda"),
]


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
