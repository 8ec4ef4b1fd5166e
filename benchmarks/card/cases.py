"""What is timed on a GPU, most telling first, and who competes."""

from importlib.util import find_spec

import torch.nn.functional as F

from benchmarks.cases import (
    COMPILED,
    COPY,
    CROSS_ENTROPIES,
    CROSS_ENTROPY,
    DTYPES,
    EAGER,
    HEAD_PEERS,
    LOSSES,
    MODULE,
    OTHER_OPS,
    OURS,
    UNFUSED,
    Case,
    head,
)

TRITON = "on Triton"  # `MaskingLoss` with that back end forced
LIGER, QUACK, CUT = "Liger", "quack", "Cut Cross-Entropy"
PACKAGES = {LIGER: "liger_kernel", QUACK: "quack", CUT: "cut_cross_entropy"}

LARGE = 128_000_000  # logits, from which the targets on a copy and on compiled cross-entropy apply
SMALL = 2**25  # up to here the host's work can hide the GPU's, so graph replay is timed too
EVERYDAY = [Case(32, 14), Case(128, 100), Case(1024, 1000), Case(1024, 1000, "bfloat16")]
SHAPES = [(4096, 50_257), (131_072, 1000), (32_768, 4096), (524_288, 256), (128, 1_000_003)]
LIGER_CASE, COLUMN_CASE = Case(8192, 128_256, "bfloat16"), Case(16_384, 10_000, "bfloat16", mask="column")
# No choice in the kernels or the table was made on these.
HELD_OUT = [
    Case(200_000, 777, "float16"),
    Case(50_000, 2600, "bfloat16", mask="block"),
    Case(7001, 21_841),
    Case(1500, 262_144, "bfloat16"),
    Case(64, 365, mask="full"),
]

FULL = [
    LIGER_CASE,
    *EVERYDAY,
    *(Case(*shape, dtype) for shape in SHAPES for dtype in reversed(DTYPES)),
    COLUMN_CASE,
    Case(128, 100, op="smoothing"),
    Case(1024, 128_256, "bfloat16", op="smoothing"),
    Case(64, 128_256, "bfloat16", op="smoothing"),
    *(Case(8192, 1000, "bfloat16", op=op) for op in ("smoothing", "mixup", "soft")),
    Case(256, 1000, "bfloat16", op="mixup"),
    Case(1024, 128_256, "bfloat16", op="mixup"),
    head(4096, 300_000, 48, "bfloat16"),
    head(8192, 100_000, 128, "bfloat16"),
    head(8192, 100_000, 256, "bfloat16"),
    head(4096, 100_000, 512, "bfloat16"),
    head(32_768, 32_000, 4096, "bfloat16"),
    head(4096, 300_000, 48),
    *HELD_OUT,
    Case(131_072, 1000, "bfloat16", mask="full"),
    Case(1024, 1000, "bfloat16", mask="full"),
    Case(1024, 1000, "bfloat16", mask="full", op="smoothing"),
    Case(16_384, 10_000, "bfloat16", mask="groups"),
    Case(2**22, 19, "bfloat16", op="pixels"),
    Case(2**20, 150, "bfloat16", op="pixels"),
    Case(4096, 50_257, "float16", op="sliced"),
    head(8192, 100_000, 128, "bfloat16", op="head-none"),
    head(6000, 77_780, 96, "bfloat16", mask="long-tail"),
    Case(4096, 50_257, "bfloat16", op="theta"),
    *(Case(8192, 1000, "bfloat16", op=op) for op in OTHER_OPS),
]
REHEARSAL = [
    Case(32, 14),
    Case(3, 300, "bfloat16", mask="column"),
    Case(4, 40, op="smoothing"),
    head(3, 20, 8),
]


def contestants(case, backends, *, compiles=True):
    if case.width:
        takes_part = dict.fromkeys(HEAD_PEERS, hasattr(F, "linear_cross_entropy"))
        takes_part |= dict.fromkeys(CROSS_ENTROPIES, compiles)
        # Liger cuts a narrow head into chunks of a row or two, and takes seconds.
        takes_part |= {
            CROSS_ENTROPY: True,
            UNFUSED: True,
            LIGER: case.width >= 512,
            CUT: case.dtype != "float32",
        }
    else:
        loss = case.op in LOSSES
        takes_part = {
            **dict.fromkeys(CROSS_ENTROPIES, loss and compiles),
            CROSS_ENTROPY: loss,
            TRITON: loss and "triton" in backends,
            COPY: True,
            **dict.fromkeys(
                [EAGER, COMPILED], compiles and (not loss or (case.op == "loss" and case.logits >= LARGE))
            ),
            LIGER: case.op in ("loss", "smoothing"),
            QUACK: case.op == "loss",
        }
    installed = [name for name in takes_part if name not in PACKAGES or find_spec(PACKAGES[name])]
    return [OURS, *[MODULE] * bool(case.width or case.op in LOSSES), *filter(takes_part.get, installed)]
