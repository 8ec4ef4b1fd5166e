"""The precision and memory format that suit a device."""

from itertools import chain

import torch
from torch import Tensor, nn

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


def lay_out(model: nn.Module, memory_format: torch.memory_format) -> nn.Module:
    """`model.to(memory_format=…)` would fail on a 5-D weight."""
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor.dim() == 4:
            tensor.data = tensor.data.to(memory_format=memory_format)
    return model


@torch.no_grad()
def drop_idle_strides(model: nn.Module, example: Tensor) -> None:
    """Give stride 1 to each convolution whose input is one pixel, which changes no result.

    With a larger stride, oneDNN's 16-bit kernels return garbage for that convolution's weight gradient.
    """

    def unstride(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if isinstance(layer, nn.Conv2d) and inputs[0].shape[-2:] == (1, 1):
            centred = tuple(size // 2 for size in layer.kernel_size)
            if layer.padding == centred and layer.kernel_size[0] % 2:
                layer.stride = 1, 1

    with nn.modules.module.register_module_forward_pre_hook(unstride):
        model.eval()(example)
