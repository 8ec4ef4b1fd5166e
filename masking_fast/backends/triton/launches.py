"""The launches of a loss, as `Launches` in gpu/kernels.py describes them.

Triton's own launch spends tens of microseconds on finding the compiled kernel for its arguments. A loss
module launches the same kernels at every step, so here each is found once, and then given only addresses.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from masking_fast._base.torch_private import current_stream
from masking_fast.backends.gpu import plans
from masking_fast.backends.gpu.plans import BUSY_BLOCKS, VECTOR_BYTES, WARP, Grid, Plan, Sweep
from masking_fast.backends.jobs import MEAN, Elbo, LossOptions, Structure, is_dense
from masking_fast.backends.triton import batch, dense, hard, language, soft, support

ASSERTS = {"debug": True, "sanitize_overflow": False}  # Triton drops asserts unless it is debugging
DENSE_REGISTERS = 128  # given no limit, ptxas spills a few to fit one more block
SHORT_ROW = 128  # classes; up to here a row that is not aligned takes narrower vectors, and has no edges
HELD_PIXEL, PIXEL_DEPTH = 32, 16  # classes: the most that a thread holds, and otherwise a part
SOFT_THREADS, SOFT_TILE, SOFT_WIDTH, SOFT_SPLITS = 128, 1024, 256, 32

Settings = dict[str, Any]  # kernels' arguments and options, by name
_OPTIONS = ("num_warps", "enable_fp_fusion", "maxnreg", *ASSERTS)
_INTERPRETED = language.INTERPRETED.value


class Buffers(NamedTuple):
    """The first arguments of `hard.loss` and `soft.loss`: those that differ from step to step."""

    logits: Tensor
    target: Tensor | None
    saved: Tensor
    scratch: Tensor | None
    result: Tensor | None
    grad_output: Tensor | None
    grad_logits: Tensor | None
    tallies: Tensor | None
    guess: Tensor | None
    evidence: Tensor | None


def launch(kernel: Any, grid: tuple[int, int], settings: Settings) -> None:
    """A plain launch, with those of the settings that the kernel takes."""
    kernel[grid](**{name: settings[name] for name in (*kernel.arg_names, *_OPTIONS) if name in settings})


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
        self.dense, self.bound = is_dense(job), dict[tuple[int, ...], list[Callable[..., None]]]()
        self.dtypes = Buffers._make([torch.float32] * len(Buffers._fields))._replace(
            logits=logits.dtype, grad_logits=logits.dtype, target=None if target is None else target.dtype
        )
        self.sums_masses = (
            options.reduction == MEAN and job.rows > batch.FEW_ROWS.value and not target.is_floating_point()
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
        if self.sums_masses or not self.options.normalised:
            with torch.cuda.device_of(saved):
                self._prepare(self.settings | {"target": target, "saved": saved})
        self._run(Buffers(logits, target, saved, scratch, result, guess, grad_logits, None, guess, None), 0)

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
        buffers = Buffers(
            logits, target, saved, scratch, None, grad_output, grad_logits, tallies, guess, evidence
        )
        self._run(buffers, grad_output.stride(0) if grad_output.dim() else 0, grad_target)

    def _prepare(self, settings: Settings) -> None:
        if not self.options.normalised:
            sweep = self.plan.sweep
            launch(
                support.normalise,
                (sweep.blocks, sweep.parts),
                settings | sweep_settings(settings["theta"], self.options, sweep),
            )
        if self.sums_masses:
            blocks = min(-(-settings["rows"] // batch.FEW_ROWS.value), self.plan.forward.blocks, BUSY_BLOCKS)
            launch(batch.sum_masses, (blocks, 1), settings | language.options(8))

    def _run(self, buffers: Buffers, grad_output_stride: int, grad_target: Tensor | None = None) -> None:
        if self.device >= 0 and self.device != torch.cuda.current_device():
            with torch.cuda.device(self.device):
                return self._run(buffers, grad_output_stride, grad_target)
        if self.dense and not self.options.normalised:
            return self._run_dense(buffers, grad_output_stride, grad_target)
        addresses = Buffers._make([0 if buffer is None else buffer.data_ptr() for buffer in buffers])
        misaligned = addresses.logits % VECTOR_BYTES, addresses.grad_logits % VECTOR_BYTES
        key = (
            *misaligned,
            grad_output_stride,
            not addresses.result,
            not addresses.guess,
            not addresses.tallies,
        )
        if (bound := self.bound.get(key)) is None:
            settings = self.settings | {"grad_output_stride": grad_output_stride}
            found = (
                self._soft(buffers, settings) if self.dense else self._hard(buffers, settings, *misaligned)
            )
            bound = self.bound[key] = found
        for run in bound:
            run(buffers if _INTERPRETED else addresses)
        return None

    def _run_dense(self, buffers: Buffers, grad_output_stride: int, grad_target: Tensor | None) -> None:
        """These kernels make no guess, so the backward pass always writes the gradient."""
        kernel, grid = (
            (dense.backward, self.plan.backward)
            if buffers.result is None
            else (dense.forward, self.plan.forward)
        )
        own = {
            "grad_output_stride": grad_output_stride,
            "grad_target": grad_target,
            "maxnreg": DENSE_REGISTERS,
        }
        launch(kernel, (grid.blocks, 1), self.settings | buffers._asdict() | _tile_settings(grid) | own)

    def _hard(
        self, buffers: Buffers, settings: Settings, logits_at: int, grad_at: int
    ) -> list[Callable[..., None]]:
        grid = self.plan.forward if buffers.tallies is None else self.plan.backward
        classes, size, stride = settings["classes"], buffers.logits.itemsize, settings["logits_stride"]
        widest = settings["VECTOR"]
        vector = math.gcd(widest, logits_at // size, grad_at // size, stride, classes)
        edges = vector < widest and classes > SHORT_ROW
        if settings["PIXELS"] or self.tabled:
            vector, edges, depth = 1, False, HELD_PIXEL if classes <= HELD_PIXEL else PIXEL_DEPTH
        else:
            vector = widest if edges else vector
            depth = grid.depth * widest // vector
        needed = -(-min(grid.stretch, classes) // (grid.lanes * vector))
        settings |= _tile_settings(grid) | {
            "stretch": grid.stretch,
            "FULL_COLUMNS": self.options.normalised
            and settings["widest_column"] == classes
            and not self.tabled,
            "DEPTH": min(depth, needed),
            "VECTOR": vector,
            "EDGES": edges,
            "HELD": needed <= depth,
            "CONGRUENT": not edges or (logits_at == grad_at and (stride - classes) % widest == 0),
        }
        stages = [hard.FROM_TABLE if self.tabled else hard.WHOLE_ROWS]
        if grid.splits > 1:
            stages = (
                [hard.JOIN_STRETCHES] if buffers.result is None else [hard.SUM_STRETCHES, hard.JOIN_STRETCHES]
            )
        blocks = _blocks(buffers, grid.blocks, grid.splits)
        return [self._bind(hard.loss, blocks, settings | {"STAGE": stage.value}) for stage in stages]

    def _soft(self, buffers: Buffers, settings: Settings) -> list[Callable[..., None]]:
        rows, classes = settings["rows"], settings["classes"]
        width = max(16, min(1 << (classes - 1).bit_length(), SOFT_WIDTH))
        height = SOFT_TILE // width
        tiles, lanes = -(-rows // height), SOFT_THREADS // height
        splits = min(
            self.plan.labels.splits, classes // plans.LEAST_STRETCH, -(-2 * BUSY_BLOCKS // tiles), SOFT_SPLITS
        )
        stretch = -(-classes // (max(splits, 1) * plans.STRETCH_MULTIPLE)) * plans.STRETCH_MULTIPLE
        splits = -(-classes // stretch)
        settings |= language.options(SOFT_THREADS // WARP) | {
            "stretch": stretch,
            "SPLITS": SOFT_SPLITS if splits > 1 else 1,
            "HEIGHT": height,
            "WIDTH": width,
            "LANES": lanes,
            "DEPTH": min(4, -(-classes // (lanes * settings["VECTOR"]))),
        }
        stages = [stage.value for stage in (soft.BY_ROW, soft.BY_LABEL, soft.BY_CLASS)]
        blocks = _blocks(buffers, min(tiles, self.plan.labels.blocks, 2 * BUSY_BLOCKS), splits)
        return [
            self._bind(soft.loss, blocks, settings | {"stages": each})
            for each in (stages if splits > 1 else [sum(stages)])
        ]

    def _bind(self, kernel: Any, grid: tuple[int, int], settings: Settings) -> Callable[..., None]:
        """A function that launches the kernel, given addresses, or in the interpreter tensors."""
        values = [settings[name] for name in kernel.arg_names[len(Buffers._fields) :]]
        if _INTERPRETED:
            nulls = [torch.empty(0, dtype=dtype, device="cpu") for dtype in self.dtypes]
            return lambda buffers: kernel[grid](
                *(null if x is None else x for x, null in zip(buffers, nulls, strict=True)), *values
            )
        options = {name: settings[name] for name in _OPTIONS if name in settings}
        run = kernel.warmup(*self.dtypes, *values, grid=grid, **options)[(*grid, 1)]
        values = [x.data_ptr() if isinstance(x, Tensor) else x for x in values]
        stream = partial(current_stream, self.device)
        return lambda addresses: run(*addresses, *values, stream=stream())


def _tile_settings(grid: Grid) -> Settings:
    tile = {"LANES": grid.lanes, "HEIGHT": grid.height, "DEPTH": grid.depth}
    return tile | language.options(grid.lanes * grid.height // WARP)


def _blocks(buffers: Buffers, blocks: int, splits: int) -> tuple[int, int]:
    """A backward pass with a guess most likely has nothing to write, so it gets few blocks to end."""
    likely_idle = buffers.result is None and buffers.guess is not None
    return min(blocks, max(BUSY_BLOCKS // splits, 1)) if likely_idle else blocks, splits
