"""Every private name of torch that the package uses. No public API does the same at the same cost.

tests/_base/test_torch_private.py checks each one, so that a new torch which changes one fails there first.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

_C: Any = torch._C

transforms_active: Callable[[], bool] = _C._are_functorch_transforms_active  # those of torch.func
wants_every_gradient: Callable[[], bool] = torch.autograd.Variable._execution_engine.is_checkpoint_valid
running_node: Callable[[], Any] = _C._current_autograd_node
_dispatch_modes = _C._len_torch_dispatch_stack
_jit_tracing = _C._is_tracing
_top_hooks = _C._autograd._top_saved_tensors_default_hooks
_has_storage = _C._has_storage

BatchNorm = torch.nn.modules.batchnorm._BatchNorm  # the base of every kind, and of those of other libraries


def forward_mode_active() -> bool:
    return forward_ad._current_level >= 0


def operators_intercepted() -> bool:
    """Whether a `TorchDispatchMode` or `torch.jit.trace` needs to see each operator."""
    return _dispatch_modes() > 0 or _jit_tracing()


def plain_autograd() -> bool:
    """False under any of the three above, and under saved-tensor hooks, such as activation checkpointing."""
    return not (
        transforms_active()
        or forward_ad._current_level >= 0
        or _dispatch_modes()
        or _jit_tracing()
        or _top_hooks(True)
    )


def in_memory(tensor: Tensor) -> bool:
    """False for what else autograd may send: zeros with no storage, a lazy negation, or a vmapped batch."""
    return _has_storage(tensor) and not tensor._is_zerotensor() and not tensor.is_neg()


def is_fake(tensor: Tensor) -> bool:
    return torch._subclasses.fake_tensor.is_fake(tensor)


def in_backward() -> bool:
    return _C._current_graph_task_id() >= 0


def graph_is_retained() -> bool:
    """Whether the backward pass that is running was given `retain_graph=True`."""
    return _C._autograd._get_current_graph_task_keep_graph()


def is_wanted(leaf: Any) -> bool:
    """Whether the backward pass that is running is to give the gradient of this leaf's node."""
    try:
        return _C._will_engine_execute_node(leaf)
    except RuntimeError:  # It refuses exactly the leaves whose gradient `autograd.grad` returns.
        return True


def is_replica(module: nn.Module) -> bool:
    """Whether it is one of the copies that `nn.DataParallel` makes for each forward pass."""
    return getattr(module, "_is_replica", False)


def is_under_fsdp(module: nn.Module) -> bool:
    """Whether FSDP or FSDP2 holds its parameters, by way of it or of a module around it."""
    return getattr(module, "_is_fsdp_managed_module", False)


def running_ddp() -> Any:
    """The `DistributedDataParallel` whose forward pass this is, or None."""
    return nn.parallel.DistributedDataParallel._active_ddp_module


def keep_from_broadcast(ddp: Any, buffers: set[Tensor]) -> None:
    ddp.parameters_to_ignore |= {name for name, buffer in ddp.module.named_buffers() if buffer in buffers}
    ddp._assign_modules_buffers()


def is_joining(ddp: Any) -> bool:
    return ddp._join_config.enable


@contextmanager
def lasting() -> Iterator[None]:
    """Tensors made here may be kept for any later call, whatever mode or transform the present one is in."""
    with torch.inference_mode(False), _C._DisableFuncTorch():
        yield


def autograd_in_operator() -> AbstractContextManager[None]:
    """Lets the body of an operator use autograd, which the dispatcher has switched off there."""
    return _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.AutogradFunctionality, False)


def assert_on_device(condition: Tensor, message: str) -> None:
    """A device-side assert, for which the host does not wait. On Apple's MPS, which has none, it waits."""
    if not condition.is_mps:
        torch._assert_async(condition, message)
    elif not condition.item():
        raise RuntimeError(message)


def current_stream(device: int) -> int:
    """The handle of a GPU's current stream. The public call takes 3 µs, to make a `Stream`."""
    return _C._cuda_getCurrentRawStream(device)


def uncompiled(model: nn.Module) -> nn.Module:
    """The module that `torch.compile` has wrapped, or else `model` itself."""
    return getattr(model, "_orig_mod", model)


def constant_when_compiled(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, which would import the compiler into every program."""
    function._dynamo_marked_constant = True
    return function
