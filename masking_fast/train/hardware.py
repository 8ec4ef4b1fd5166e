"""The precision and memory format that suit a device."""

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def default_precision(device: torch.device) -> str:
    """Emulated bfloat16 runs too, but several times slower than float32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        capabilities = torch.cpu.get_capabilities()
        if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"):
            return "bf16"
    return "fp32"


def memory_format(device: torch.device, precision: str) -> torch.memory_format:
    """Channels-last is the native order of oneDNN's CPU kernels, and of a GPU's 16-bit ones."""
    native = device.type == "cpu" or (device.type == "cuda" and precision != "fp32")
    return torch.channels_last if native else torch.contiguous_format
