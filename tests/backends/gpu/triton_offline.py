"""Compiles the Triton kernels for a GPU with no driver, by running the real launchers on meta tensors."""

from contextlib import contextmanager
from unittest import mock

from backends.gpu import sass
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import driver, jit

from masking_fast.backends import packing


class _NoDriver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability  # Triton keeps a target for each device.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


@contextmanager
def compiling(capability):
    """Yields a list, to which each launch adds its compiled kernel in place of running."""
    launched, run = [], jit.JITFunction.run

    def only_compile(self, *arguments, warmup, **options):
        launched.append(run(self, *arguments, warmup=True, **options))
        return launched[-1]

    with (
        mock.patch.object(driver, "_active", _NoDriver(capability)),
        mock.patch.object(jit.JITFunction, "run", only_compile),
        mock.patch.object(CompiledKernel, "run"),
        mock.patch.object(packing, "_require_memory"),
    ):
        yield launched


def machine_code(compiled, folder, code=True):
    path = folder / "kernel.cubin"
    path.write_bytes(compiled.asm["cubin"])
    (kernel,) = sass.kernels(path, code=code)
    return kernel
