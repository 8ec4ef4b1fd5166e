"""The launches of a loss, as `Launches` in gpu/kernels.py describes them.

Triton's own launch spends tens of microseconds on finding the compiled kernel for its arguments. A loss
module launches the same kernels at every step, so here each is found once, and then given only addresses.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from masking_fast._base.torch_private import current_stream
from masking_fast.backends.gpu import plans
from masking_fast.backends.gpu.plans import BUSY_BLOCKS, VECTOR_BYTES, WARP, Grid, Plan, Sweep
from masking_fast.backends.jobs import MEAN, Elbo, LossOptions, Structure, is_dense
from masking_fast.backends.triton import batch, dense, hard, language, soft, support

ASSERTS = {"debug": True, "sanitize_overflow": False}  # Triton drops asserts unless it is debugging
# A thread's registers, where it would take more: 512 threads then fit on a multiprocessor.
MOST_REGISTERS = {"maxnreg": 128}
SHORT_ROW = 128  # classes; up to here a row that is not aligned takes narrower vectors, and has no edges
HELD_PIXEL, PIXEL_DEPTH = 32, 16  # classes: the most that a thread holds, and otherwise a part
FEW_HELD = 32  # logits in a thread; more leave no registers for a column's s, or for unaligned stores
SOFT_THREADS, SOFT_ROWS = 128, 4  # of a block of `soft.loss`, and at most of a thread
SOFT_TILE, SOFT_WIDTH = 1024, 512  # at most: the logits that a block takes at a time, and the classes
SOFT_SPLITS, SOFT_BLOCKS = 32, 2048  # at most

Settings = dict[str, Any]  # kernels' arguments and options, by name
_OPTIONS = ("num_warps", "enable_fp_fusion", "maxnreg", *ASSERTS)
_INTERPRETED = language.INTERPRETED.value


class Buffers(NamedTuple):
    """The arguments that differ from step to step. A kernel lists those that it takes before all others."""

    logits: Any
    target: Any
    saved: Any
    scratch: Any
    result: Any  # only in a forward pass
    grad_output: Any
    grad_logits: Any
    grad_target: Any
    tallies: Any
    guess: Any
    evidence: Any


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, int]
    settings: Settings  # It takes those that it names.

    def run(self) -> None:
        self.kernel[self.grid](**self._among(*self.kernel.arg_names, *_OPTIONS))

    def bind(self, dtypes: Buffers) -> Callable[[Buffers, int], None]:
        """A function of the buffers' addresses and a stream. In the interpreter it takes tensors."""
        kernel, grid, names = self.kernel, self.grid, self.kernel.arg_names
        taken = [Buffers._fields.index(name) for name in names if name in Buffers._fields]
        values = [self.settings[name] for name in names if name not in Buffers._fields]
        if _INTERPRETED:
            nulls = [dtype and torch.empty(0, dtype=dtype, device="cpu") for dtype in dtypes]
            return lambda buffers, stream: kernel[grid](
                *(nulls[i] if buffers[i] is None else buffers[i] for i in taken), *values
            )
        compiled = kernel.warmup(*(dtypes[i] for i in taken), *values, grid=grid, **self._among(*_OPTIONS))
        values = [x.data_ptr() if isinstance(x, Tensor) else x for x in values]
        # The launcher itself, as Inductor calls it. `compiled[grid]` takes twice as long, to run hooks.
        run, metadata = compiled.run, (compiled.packed_metadata, None, None, None)
        return lambda at, stream: run(
            *grid, 1, stream, compiled.function, *metadata, *[at[i] for i in taken], *values
        )

    def _among(self, *names: str) -> Settings:
        return {name: self.settings[name] for name in names if name in self.settings}


def sweep_settings(theta: Tensor, of: LossOptions | Structure, sweep: Sweep) -> Settings:
    return {
        "theta": theta,
        "theta_stride": theta.stride(0),
        "draws": len(theta) if theta.dim() == 2 else 1,
        "packed": of.layout.packed,
        "classes": of.layout.classes,
        "nnz": of.layout.nnz,
        "alpha": of.alpha,
        "beta": of.beta,
        "LANES": sweep.lanes,
        "HEIGHT": sweep.height,
        "STACK": sweep.stack,
        **language.options(sweep.lanes * sweep.height * sweep.stack // WARP),
    }


class Launches:
    """If `tabled`, the job's logits are the tiled head's table."""

    def __init__(self, job: Elbo, plan: Plan, tabled: bool = False) -> None:
        logits, target, options, layout = job.logits, job.target, job.options, job.options.layout
        self.plan, self.options, self.tabled, self.device = plan, options, tabled, logits.get_device()
        self.dense, self.bound = is_dense(job), dict[tuple[int, ...], list[Callable[[Buffers, int], None]]]()
        of_target, floats = None if target is None else target.dtype, [torch.float32] * len(Buffers._fields)
        self.dtypes = Buffers(*floats)._replace(
            logits=logits.dtype, grad_logits=logits.dtype, target=of_target, grad_target=of_target
        )
        constant = job.leak is None or (job.leak.is_cpu and not options.normalised)
        self.settings: Settings = {
            "theta": job.theta,
            "leak": None if constant else job.leak,
            "fixed_leak": job.leak.item() if constant and job.leak is not None else 0.0,
            "weight": logits.new_empty(0, dtype=torch.float32) if job.weight is None else job.weight,
            "logits_stride": logits.stride(0),
            "grad_logits_stride": logits.shape[1],
            "target_stride": 0 if target is None else target.stride(0),
            "rows": job.rows,
            "pixels": job.pixels,
            "per_sample": job.theta.dim() - 1,
            "voters": job.voters,
            "voter_stride": job.voter_stride if options.votes else 0,
            "parts": plan.sweep.parts,
            "copies": plan.copies,
            **layout._asdict(),
            **options._asdict(),
            "ignores": int(options.ignore_index is not None),
            "ignore_index": options.ignore_index or 0,
            **{f"{part}_at": offset for part, offset in plan.saved._asdict().items()},
            "PIXELS": logits.dim() > 2,
            "NORMALISED": options.normalised,
            "VECTOR": VECTOR_BYTES // logits.itemsize,
            **ASSERTS,
        }

    def forward(
        self,
        logits: Tensor,
        target: Tensor | None,
        result: Tensor,
        saved: Tensor,
        scratch: Tensor | None,
        grad_logits: Tensor | None,
        guess: Tensor | None,
    ) -> None:
        self._run(
            Buffers(logits, target, saved, scratch, result, guess, grad_logits, None, None, guess, None), 0
        )

    def backward(
        self,
        logits: Tensor,
        target: Tensor | None,
        saved: Tensor,
        scratch: Tensor | None,
        grad_output: Tensor,
        grad_logits: Tensor | None,
        grad_target: Tensor | None,
        tallies: Tensor | None,
        guess: Tensor | None,
        evidence: Tensor | None,
    ) -> None:
        outputs, stride = (
            (grad_logits, grad_target, tallies),
            grad_output.stride(0) if grad_output.dim() else 0,
        )
        self._run(
            Buffers(logits, target, saved, scratch, None, grad_output, *outputs, guess, evidence), stride
        )

    def _run(self, buffers: Buffers, stride: int) -> None:
        if self.device >= 0 and self.device != torch.cuda.current_device():
            with torch.cuda.device(self.device):
                return self._run(buffers, stride)
        at = Buffers._make([0 if buffer is None else buffer.data_ptr() for buffer in buffers])
        kind = buffers.result is None, buffers.guess is None, buffers.tallies is None
        key = *kind, stride, at.logits % VECTOR_BYTES, at.grad_logits % VECTOR_BYTES
        if key not in self.bound:
            launches = self._launches(buffers, self.settings | {"grad_output_stride": stride})
            self.bound[key] = [launch.bind(self.dtypes) for launch in launches]
        stream = current_stream(self.device) if self.device >= 0 else 0
        for run in self.bound[key]:
            run(buffers if _INTERPRETED else at, stream)

    def _launches(self, buffers: Buffers, settings: Settings) -> Iterator[Launch]:
        plan, options, forward = self.plan, self.options, buffers.result is not None
        if forward and not options.normalised:
            of_sweep = sweep_settings(settings["theta"], options, plan.sweep)
            yield Launch(support.normalise, (plan.sweep.blocks, plan.sweep.parts), settings | of_sweep)
        shares = _cover(settings["rows"], batch.FEW_ROWS.value)
        if forward and options.reduction == MEAN and self.dtypes.target == torch.int64 and shares > 1:
            blocks = min(shares, plan.forward.blocks, BUSY_BLOCKS)
            yield Launch(batch.sum_masses, (blocks, 1), settings | language.options(8))
        if not self.dense:
            yield from self._hard(buffers, settings)
        elif options.normalised:
            yield from self._soft(buffers, settings)
        else:  # These make no guess, so the backward pass always writes the gradient.
            kernel, grid = (dense.forward, plan.forward) if forward else (dense.backward, plan.backward)
            yield Launch(kernel, (grid.blocks, 1), settings | _of_tile(grid) | MOST_REGISTERS)

    def _hard(self, buffers: Buffers, settings: Settings) -> Iterator[Launch]:
        grid = self.plan.forward if buffers.tallies is None else self.plan.backward
        classes, stride, widest = settings["classes"], settings["logits_stride"], settings["VECTOR"]
        logits_at, grad_at = (
            0 if x is None else x.data_ptr() // x.itemsize for x in (buffers.logits, buffers.grad_logits)
        )
        vector = math.gcd(widest, logits_at, grad_at, stride, classes)
        edges = vector < widest and classes > SHORT_ROW
        vector = widest if edges else vector
        full_columns = settings["widest_column"] == classes and self.options.normalised and not self.tabled
        congruent = not edges or math.gcd(logits_at - grad_at, stride - classes) % widest == 0
        held = grid.depth * widest
        depth = (min(held, FEW_HELD) if full_columns or not congruent else held) // vector
        if settings["PIXELS"] or self.tabled:
            vector, edges, depth = 1, False, HELD_PIXEL if classes <= HELD_PIXEL else PIXEL_DEPTH
        needed = 1 if self.tabled else _cover(min(grid.stretch, classes), grid.lanes * vector)
        settings |= _of_tile(grid) | {
            "stretch": grid.stretch,
            "FULL_COLUMNS": full_columns,
            "DEPTH": min(depth, needed),
            "VECTOR": vector,
            "EDGES": edges,
            "HELD": needed <= depth,
            "CONGRUENT": congruent,
        }
        if full_columns or min(depth, needed) * vector > FEW_HELD:
            settings |= MOST_REGISTERS
        if grid.splits > 1 and buffers.result is not None:
            yield Launch(
                hard.loss, (grid.blocks, grid.splits), settings | {"STAGE": hard.SUM_STRETCHES.value}
            )
        stage = (
            hard.JOIN_STRETCHES if grid.splits > 1 else hard.FROM_TABLE if self.tabled else hard.WHOLE_ROWS
        )
        yield Launch(hard.loss, _blocks(buffers, grid.blocks, grid.splits), settings | {"STAGE": stage.value})

    def _soft(self, buffers: Buffers, settings: Settings) -> Iterator[Launch]:
        rows, classes, planned = settings["rows"], settings["classes"], self.plan.labels
        width = max(16, min(1 << (classes - 1).bit_length(), SOFT_WIDTH))
        height = min(SOFT_TILE, SOFT_ROWS * max(width, SOFT_THREADS)) // width
        tiles, lanes = _cover(rows, height), SOFT_THREADS // height
        splits = min(planned.splits, classes // plans.LEAST_STRETCH, _cover(SOFT_BLOCKS, tiles), SOFT_SPLITS)
        stretch = _cover(classes, max(splits, 1) * plans.STRETCH_MULTIPLE) * plans.STRETCH_MULTIPLE
        splits = _cover(classes, stretch)
        settings |= language.options(SOFT_THREADS // WARP) | MOST_REGISTERS
        settings |= {
            "stretch": stretch,
            "SPLITS": SOFT_SPLITS if splits > 1 else 1,
            "HEIGHT": height,
            "WIDTH": width,
            "LANES": lanes,
            "DEPTH": min(4, _cover(classes, lanes * settings["VECTOR"])),
        }
        grid = _blocks(buffers, min(tiles, planned.blocks, SOFT_BLOCKS), splits)
        stages = [stage.value for stage in (soft.BY_ROW, soft.BY_LABEL, soft.BY_CLASS)]
        for each in stages if splits > 1 else [sum(stages)]:
            yield Launch(soft.loss, grid, settings | {"stages": each})


def _of_tile(grid: Grid) -> Settings:
    tile = {"LANES": grid.lanes, "HEIGHT": grid.height, "DEPTH": grid.depth}
    return tile | language.options(grid.lanes * grid.height // WARP)


def _blocks(buffers: Buffers, blocks: int, splits: int) -> tuple[int, int]:
    """A backward pass with a guess most likely has nothing to write, so it starts few blocks."""
    likely_idle = buffers.result is None and buffers.guess is not None
    return min(blocks, _cover(BUSY_BLOCKS, splits)) if likely_idle else blocks, splits


def _cover(size: int, step: int) -> int:
    return -(-size // step)
