"""The Triton kernels, as gpu/kernels.py describes them. launches.py launches those of the loss."""

from torch import Tensor

from masking_fast.backends.gpu.plans import TOTALS, Grain, Sweep
from masking_fast.backends.jobs import Elbo, Sigmoid, Structure
from masking_fast.backends.triton import language, soft, support
from masking_fast.backends.triton.launches import Launch, Launches, sweep_settings
from masking_fast.backends.triton.sigmoid import tempered_sigmoid
from masking_fast.backends.triton.transpose import transpose_tiles

GRAIN = Grain(rows=1, cells=1, blocks=4096, holds_rows=False, partials=soft.PARTIALS.value)
LEAST_CAPABILITY = 8, 0
_SIGMOID_BLOCK = 2048

elbo = Launches


def is_emulated() -> bool:
    return language.INTERPRETED.value


def theta_gradient(job: Elbo, sweep: Sweep, tallies: Tensor, out: Tensor) -> None:
    options = job.options
    settings = sweep_settings(job.theta, options, sweep) | {
        "allowed": options.allowed,
        "structure_weight": options.structure_weight,
        "grad_output": tallies,
        "grad_output_stride": options.layout.nnz + TOTALS,
        "out": out,
        "TALLIED": True,
    }
    Launch(support.theta_gradient, (sweep.blocks, sweep.parts), settings).run()


def structure(job: Structure, sweep: Sweep, grad_output: Tensor | None, out: Tensor) -> None:
    settings = sweep_settings(job.theta, job, sweep) | {
        "allowed": None,
        "structure_weight": 0.0,
        "grad_output": grad_output,
        "grad_output_stride": 0 if grad_output is None else grad_output.stride(0),
        "out": out,
        "TALLIED": False,
    }
    kernel = support.structure if grad_output is None else support.theta_gradient
    Launch(kernel, (sweep.blocks, sweep.parts), settings).run()


def sigmoid(job: Sigmoid, grad_output: Tensor | None, out: Tensor) -> None:
    size = out.numel()
    tempered_sigmoid[-(-size // _SIGMOID_BLOCK), 1](
        job.s, grad_output, out, size, job.alpha, job.beta, _SIGMOID_BLOCK, **language.options(8)
    )


def transpose(batch: Tensor, out: Tensor) -> None:
    count, height, width = batch.shape
    rows, columns = (32, 128) if width > height else (128, 32)
    tiles = count * -(-height // rows) * -(-width // columns)
    transpose_tiles[tiles, 1](batch, out, height, width, rows, columns, **language.options(8))
