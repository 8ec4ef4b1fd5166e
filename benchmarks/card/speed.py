"""Times each GPU back end beside every peer."""

import traceback
from dataclasses import asdict
from functools import partial

import torch
import torch._inductor.config
import torch.nn.functional as F

import masking_fast as mf
from benchmarks import contestants
from benchmarks.card import cases, record
from benchmarks.card.device import available_backends, compile_ahead, peak_bytes, seconds, workers
from benchmarks.inputs import SMOOTHING, Inputs
from masking_fast import backends

# The peers are compiled ahead on a busy card. Their tiles must be picked again, once it is quiet.
torch._inductor.config.autotune_local_cache = False


def build(name, case, inputs):
    logits, target = inputs.logits, inputs.target
    if name in backends.GPU_NAMES:
        return mf.backend(name)(contestants.build(cases.OURS, case, inputs))
    if name == cases.COPY:
        return partial(torch.empty_like(logits).copy_, logits.detach())
    if name == cases.COMPILED_CROSS_ENTROPY and not case.width:
        compiled = torch.compile(lambda *pair: F.cross_entropy(*pair), fullgraph=True, dynamic=False)
        return contestants.training_step(compiled, logits, target)
    if name == cases.LIGER and case.width:
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy as fused

        return contestants.training_step(fused, logits, inputs.head[0], target, inputs.head[1])
    if name == cases.LIGER:
        from liger_kernel.transformers.functional import liger_cross_entropy

        loss = partial(liger_cross_entropy, label_smoothing=SMOOTHING if case.op == "smoothing" else 0.0)
        return contestants.training_step(
            loss, logits.detach().clone().requires_grad_(), target
        )  # overwritten
    return contestants.build(name, case, inputs)


def prepare(case, device):
    inputs, compiles = Inputs.of(case, device), device.type == "cuda" or case == cases.REHEARSAL[0]
    names = cases.contestants(case, available_backends(), compiles=compiles)
    return contestants.checked_steps(case, inputs, names, build), inputs.sizes()


def _warm(case, device):
    inputs = Inputs.of(case, device)
    torch.compiler.reset()
    for name in cases.contestants(case, available_backends()):
        if name not in (cases.COPY, cases.EAGER, cases.CROSS_ENTROPY, cases.DENSE):
            build(name, case, inputs)()
    del inputs
    torch.cuda.empty_cache()


def suite(device):
    return cases.FULL if device.type == "cuda" else cases.REHEARSAL


def warm(folder, device):
    compile_ahead(partial(_warm, device=device), suite(device), workers(device, 8 * 2**30))


def time_case(case, folder, device):
    steps, sizes = prepare(case, device)
    if case.width:
        peaks = {name: peak_bytes(steps[name], device) for name in (cases.OURS, cases.CROSS_ENTROPY)}
        record.append(folder, "memory", case=asdict(case), figures=peaks, **sizes)
    for replay in [False, True] if case.logits <= cases.SMALL else [False]:
        if replay:
            steps.pop(cases.LIGER, None)  # It waits for the card, which no graph can.
        figures = seconds(steps, device, replay=replay)
        record.append(folder, "speed", case=asdict(case), replay=replay, figures=figures, **sizes)


def run(folder, device):
    """One case that fails costs the others nothing. Returns whether any did."""
    failed = False
    for case in suite(device):
        try:
            time_case(case, folder, device)
        except torch.OutOfMemoryError:
            record.append(folder, "skipped", case=case.name, reason="too large for this card")
        except Exception as error:
            traceback.print_exc()
            record.append(folder, "skipped", case=case.name, reason=f"FAILED: {error!r:.200}")
            failed = True
        torch.cuda.empty_cache()
    return failed
