"""What is measured: shapes, masks and ops, and who competes on each."""

import re
from dataclasses import dataclass

THREADS = 2
DTYPES = ("float32", "bfloat16")

# The contestants.
OURS = "ours"
OURS_COMPILED = "ours, compiled"
MODULE = "MaskingLoss"
EAGER = "eager"
COMPILED = "compiled"
CROSS_ENTROPY = "cross-entropy"
COMPILED_CROSS_ENTROPY = "cross-entropy, compiled"
UNFUSED = "unfused"
DENSE = "dense"
FLOOR = "floor"

# The ops that cross-entropy has too. "sliced" logits are a view of wider rows; "pixels" are [B, C, 64, 64].
LOSSES = ("loss", "smoothing", "soft", "sliced", "pixels")

# Under this many logits no target names the compiled peer, and compiling it takes most of a case's time.
COMPILED_FROM = 250_000
# Past these sizes a peer takes seconds a step, or more memory than a run should.
PEERS_UP_TO = 110_000_000
DENSE_UP_TO = 10**10


@dataclass(frozen=True)
class Case:
    """`op` is "loss", which the verdicts judge, or another key of `ours.FORWARDS`.

    With a `width` it is "head" or "head-none": a classifier head and its loss, as a mean or for each row.
    """

    batch: int
    classes: int
    dtype: str = "float32"
    mask: str = "tridiagonal"
    op: str = "loss"
    compile_ours: bool = False
    width: int = 0

    @property
    def name(self):
        sizes = "x".join(str(size) for size in (self.batch, self.classes, self.width) if size)
        return f"{self.op}-{self.mask}-{sizes}-{self.dtype}"

    @property
    def logits(self):
        return self.batch * self.classes

    @property
    def logit_bytes(self):
        return self.logits * (4 if self.dtype == "float32" else 2)

    @property
    def contestants(self):
        loss, affordable = self.op == "loss", self.logits <= PEERS_UP_TO
        if self.width:
            unfused = [UNFUSED, CROSS_ENTROPY, COMPILED_CROSS_ENTROPY] if affordable else []
            return [OURS, MODULE, *unfused, *([DENSE] if self == DENSE_HEAD else [])]
        takes_part = {
            OURS: True,
            MODULE: loss,
            OURS_COMPILED: self.compile_ours,
            FLOOR: loss,
            CROSS_ENTROPY: affordable and self.op in LOSSES,
            EAGER: affordable,
            COMPILED: affordable and self.logits >= COMPILED_FROM,
            DENSE: loss
            and self.mask in ("tridiagonal", "full")
            and self.logits * self.classes <= DENSE_UP_TO,
        }
        return [name for name, included in takes_part.items() if included]


def head(batch, classes, width, dtype="float32", mask="block", op="head"):
    return Case(batch, classes, dtype, mask, op, width=width)


DENSE_HEAD, LARGE_HEAD = head(1024, 10_000, 128), head(4096, 300_000, 48)
GROWING_HEADS = [head(512, 100_000, 64), head(512, 1_000_000, 64)]
HEADS = [
    head(128, 1000, 512),
    head(4096, 1000, 64),
    DENSE_HEAD,
    head(1024, 10_000, 128, op="head-none"),
    head(1024, 10_000, 1024),
    head(1024, 10_000, 1024, op="head-none"),
    head(777, 21_841, 96, mask="groups"),
    head(1024, 50_000, 128, "bfloat16"),
    head(2048, 20_000, 512, "bfloat16"),
    *GROWING_HEADS,
]
SHAPES = [
    (32, 10),
    (4096, 10),
    (512, 100),
    (4096, 100),
    (256, 1000),
    (1024, 1000),
    (1024, 3001),
    (32, 100_000),
    (333, 21_841),
    (4096, 10_000),
    (1024, 100_000),
]
OTHER_OPS = ["smoothing", "soft", "per-sample", "product", "structure", "sigmoid"]

SPEED = {
    "full": [
        Case(128, 10, compile_ours=True),
        Case(128, 10, "bfloat16"),
        *(Case(*shape, dtype) for shape in SHAPES for dtype in DTYPES),
        Case(4096, 1000, compile_ours=True),
        Case(4096, 1000, "bfloat16"),
        Case(4096, 100_000, "bfloat16"),
        Case(4096, 100, mask="block"),
        Case(1024, 10_000, "bfloat16", mask="block"),
        Case(2047, 1001, mask="groups"),
        Case(128, 10, mask="column"),
        Case(2047, 1001, mask="column"),
        Case(256, 30_000, "bfloat16", mask="column"),
        *(Case(512, 1000, op=op) for op in OTHER_OPS),
        Case(1024, 5003, "float16", op="sliced"),
        Case(2**16, 19, op="pixels"),
        Case(2**14, 150, "bfloat16", op="pixels"),
        Case(1024, 100, mask="full"),
        *HEADS,
    ],
    "quick": [Case(128, 10), Case(512, 100, "bfloat16", mask="block"), Case(4096, 1000), Case(1024, 10_000)],
}
MEMORY = {
    "full": [
        Case(4096, 10_000),
        Case(1024, 100_000, "bfloat16"),
        Case(1024, 30_000, mask="column"),
        LARGE_HEAD,
        *GROWING_HEADS,
    ],
    "quick": [Case(1024, 10_000)],
}


def select(suites, suite, pattern):
    return [case for case in suites[suite] if re.search(pattern, case.name)]
