"""The device, precision and memory format of a run."""

import os

import torch
from accelerate import Accelerator, PartialState

from masking_fast.data.errors import InputError


def start_accelerator() -> Accelerator:
    """The best device, in bfloat16 where that is faster. Accelerate's environment variables overrule both."""
    state = PartialState()
    if state.num_processes > 1:
        raise InputError(f"the trainer runs in one process, and was started in {state.num_processes}")
    default = "bf16" if has_bfloat16_units(state.device) else "no"
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", default)
    return Accelerator(mixed_precision=precision)


def memory_format(accelerator: Accelerator) -> torch.memory_format:
    """Channels-last is the native order of oneDNN's CPU kernels, and of a GPU's 16-bit ones."""
    device, mixed = accelerator.device.type, accelerator.mixed_precision != "no"
    return torch.channels_last if device == "cpu" or (device == "cuda" and mixed) else torch.contiguous_format


def has_bfloat16_units(device: torch.device) -> bool:
    """Emulated bfloat16 runs too, but several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        capabilities = torch.cpu.get_capabilities()
        return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return False
