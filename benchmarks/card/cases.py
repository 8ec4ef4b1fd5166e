"""What is timed on a card, most telling first, and who competes."""

from importlib.util import find_spec

from benchmarks.cases import (
    COMPILED,
    COMPILED_CROSS_ENTROPY,
    CROSS_ENTROPY,
    DENSE,
    DTYPES,
    EAGER,
    LOSSES,
    MODULE,
    OTHER_OPS,
    OURS,
    UNFUSED,
    Case,
    head,
)

COPY = "copy"
LIGER = "Liger"

LARGE = 128_000_000  # logits, from which the targets on bandwidth and speed-up apply
SMALL = 2**25  # up to here the host's work can hide the card's, so graph replay is timed too
PAPER_SHAPES = [(128, 10), (128, 100), (32, 14)]  # CIFAR-10, CIFAR-100 and Clothing1M
SHAPES = [(4096, 50_257), (131_072, 1000), (32_768, 4096), (524_288, 256), (128, 1_000_003)]

FULL = [
    Case(8192, 128_256, "bfloat16"),
    *(Case(*shape, dtype) for shape in SHAPES for dtype in reversed(DTYPES)),
    *(Case(*shape) for shape in PAPER_SHAPES),
    head(4096, 300_000, 48, "bfloat16"),
    head(8192, 100_000, 128, "bfloat16"),
    head(8192, 100_000, 128, "bfloat16", op="head-none"),
    head(6000, 77_780, 96, "bfloat16", mask="long-tail"),
    head(8192, 100_000, 256, "bfloat16"),
    head(4096, 100_000, 512, "bfloat16"),
    head(4096, 300_000, 48),
    head(32_768, 32_000, 4096, "bfloat16"),
    head(1024, 1_000_000, 128, "bfloat16"),
    Case(1024, 1000, "bfloat16"),
    Case(1024, 21_841, "bfloat16"),
    Case(16_384, 10_000, "bfloat16", mask="groups"),
    Case(16_384, 10_000, "bfloat16", mask="column"),
    *(Case(8192, 1000, "bfloat16", op=op) for op in OTHER_OPS),
    Case(1024, 128_256, "bfloat16", op="smoothing"),
    Case(64, 128_256, "bfloat16", op="smoothing"),
    Case(256, 1000, "bfloat16", op="soft"),
    Case(4096, 50_257, "float16", op="sliced"),
    Case(2**22, 19, "bfloat16", op="pixels"),
    Case(2**20, 150, "bfloat16", op="pixels"),
]
REHEARSAL = [
    Case(32, 14),
    Case(3, 300, "bfloat16", mask="column"),
    Case(4, 40, op="smoothing"),
    head(3, 20, 8),
]


def contestants(case, backends, *, compiles=True):
    has_liger = find_spec("liger_kernel") is not None
    if case.width:  # Liger cuts a narrow head into chunks of a row or two, and takes seconds.
        others = [COMPILED_CROSS_ENTROPY] * compiles + [LIGER] * (has_liger and case.width >= 512)
        return [OURS, MODULE, UNFUSED, CROSS_ENTROPY, *others]
    hard = case.op == "loss"
    takes_part = {
        OURS: True,
        **dict.fromkeys(backends, True),
        MODULE: case.op in LOSSES,
        COPY: True,
        EAGER: True,
        COMPILED: compiles,
        CROSS_ENTROPY: case.op in LOSSES,
        COMPILED_CROSS_ENTROPY: compiles and hard and case.logits >= LARGE,
        LIGER: case.op in ("loss", "smoothing") and has_liger,
        DENSE: hard and case.classes <= 4096,
    }
    return [name for name, included in takes_part.items() if included]
