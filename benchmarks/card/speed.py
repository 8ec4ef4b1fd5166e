"""Times `MaskingLoss` and the ops beside every peer."""

import traceback
from dataclasses import asdict
from functools import partial

import torch
import torch._inductor.config

import masking_fast as mf
from benchmarks import contestants, ours
from benchmarks.card import cases, record
from benchmarks.card.device import available_backends, compile_ahead, peak_bytes, seconds, workers
from benchmarks.inputs import SMOOTHING, Inputs

# The peers are compiled ahead on a busy GPU. Their tiles must be picked again, once it is quiet.
torch._inductor.config.autotune_local_cache = False


def build(name, case, inputs):
    """The other libraries' contestants are here, and the rest in contestants.py."""
    logits, target, step = inputs.logits, inputs.target, contestants.training_step
    if name == cases.LIGER and case.width:
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        weight, bias = inputs.head
        return step(liger_fused_linear_cross_entropy, logits, weight, target, bias)
    if name == cases.LIGER:
        from liger_kernel.transformers.functional import liger_cross_entropy

        loss = partial(liger_cross_entropy, label_smoothing=SMOOTHING if case.op == "smoothing" else 0.0)
        return overwriting_step(loss, logits.detach().clone().requires_grad_(), target)
    if name == cases.QUACK:
        from quack.cross_entropy import cross_entropy

        return step(cross_entropy, logits, target)
    if name == cases.CUT:  # It takes no bias, and by default leaves out small gradients, as we do not.
        from cut_cross_entropy import linear_cross_entropy

        reduction = "none" if case.op == "head-none" else "mean"
        return step(partial(linear_cross_entropy, reduction=reduction), logits, inputs.head[0], target)
    return contestants.build(name, case, inputs)


def overwriting_step(loss, logits, target):
    """For a loss whose gradient is its input's memory, which `backward()` would copy into a leaf."""
    return lambda: torch.autograd.grad(loss(logits, target), logits)


def prepare(case, device):
    inputs, compiles = Inputs.of(case, device), device.type == "cuda" or case == cases.REHEARSAL[0]
    names = cases.contestants(case, available_backends(), compiles=compiles)
    steps = contestants.checked_steps(case, inputs, [name for name in names if name != cases.TRITON], build)
    if cases.TRITON in names:
        steps[cases.TRITON] = mf.backend("triton")(steps[cases.MODULE])
        steps[cases.TRITON]()
    return steps, inputs.sizes()


def _warm(case, device):
    ours.AGE = 1
    prepare(case, device)
    torch.cuda.empty_cache()


def suite(device):
    return cases.FULL if device.type == "cuda" else cases.REHEARSAL


def warm(folder, device):
    compile_ahead(partial(_warm, device=device), suite(device), workers(device, 20 * 2**30))


def time_case(case, folder, device):
    steps, sizes = prepare(case, device)
    if case.width:
        peaks = {name: peak_bytes(steps[name], device) for name in (cases.MODULE, cases.CROSS_ENTROPY)}
        record.append(folder, "memory", case=asdict(case), figures=peaks, **sizes)
    for replay in [False, True] if case.logits <= cases.SMALL else [False]:
        if replay:
            steps.pop(cases.LIGER, None)  # It waits for the GPU, which no graph can.
        figures = seconds(steps, device, replay=replay, uneven=(cases.MODULE, cases.TRITON))
        record.append(folder, "speed", case=asdict(case), replay=replay, figures=figures, **sizes)


def run(folder, device):
    """One case that fails costs the others nothing. Returns whether any did."""
    failed, ours.AGE = False, ours.AGE if device.type == "cuda" else 1
    for case in suite(device):
        try:
            time_case(case, folder, device)
        except torch.OutOfMemoryError:
            record.append(folder, "skipped", case=case.name, reason="too large for this GPU")
        except Exception as error:
            traceback.print_exc()
            record.append(folder, "skipped", case=case.name, reason=f"FAILED: {error!r:.200}")
            failed = True
        torch.cuda.empty_cache()
    return failed
