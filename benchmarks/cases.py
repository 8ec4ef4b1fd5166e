"""What is measured: shapes, masks and ops, and who competes on each."""

import re
from dataclasses import dataclass

import torch.nn.functional as F

THREADS = 2
DTYPES = ("float32", "bfloat16")

# The contestants.
MODULE = "MaskingLoss"  # learning included: the headline, wherever it takes part
OURS = "ours"  # the function for the op, such as `masking_loss`
MODULE_COMPILED = "MaskingLoss, compiled"
EAGER = "eager"
COMPILED = "compiled"
CROSS_ENTROPY = "cross-entropy"
COMPILED_CROSS_ENTROPY = "cross-entropy, compiled"
CHUNKED = "linear_cross_entropy"  # with torch's default chunks
CHUNKED_COMPACT = "linear_cross_entropy, compact"  # 512 rows at a time, multiplied in the head's dtype
UNFUSED = "unfused"
DENSE = "dense"
COPY = "copy"

CROSS_ENTROPIES = (CROSS_ENTROPY, COMPILED_CROSS_ENTROPY)
HEAD_PEERS = (*CROSS_ENTROPIES, CHUNKED, CHUNKED_COMPACT)

# The ops that cross-entropy has too. Their θ is a constant, and they have no structure term. "sliced" logits
# are a view of wider rows, and "pixels" are [B, C, 64, 64]. A "mixup" row has two labels.
LOSSES = ("loss", "smoothing", "mixup", "soft", "sliced", "pixels")
# "theta" is the loss with the structure term and the gradient of θ, and "per-sample" has a θ for each row.
OTHER_OPS = ["theta", "per-sample", "product", "structure", "sigmoid"]

# Under this many logits no target names the same maths, and compiling it takes most of a case's time.
COMPILED_FROM = 250_000
# Past these sizes a peer takes seconds a step, or more memory than a run should.
PEERS_UP_TO = 110_000_000
DENSE_UP_TO = 5 * 10**9


@dataclass(frozen=True)
class Case:
    """`op` is one of `LOSSES` or `OTHER_OPS`.

    With a `width` it is "head" or "head-none": a classifier head and its loss, as a mean or for each row.
    """

    batch: int
    classes: int
    dtype: str = "float32"
    mask: str = "tridiagonal"
    op: str = "loss"
    compile_module: bool = False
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
        loss, affordable = self.op in LOSSES, self.logits <= PEERS_UP_TO
        if self.width:
            peers = HEAD_PEERS if hasattr(F, "linear_cross_entropy") else CROSS_ENTROPIES
            return [OURS, MODULE, *([UNFUSED, *peers] if affordable else [])]
        takes_part = {
            OURS: True,
            MODULE: loss,
            MODULE_COMPILED: self.compile_module,
            COPY: self.op == "loss",
            **dict.fromkeys(CROSS_ENTROPIES, loss and affordable),
            EAGER: affordable,
            COMPILED: affordable and self.logits >= COMPILED_FROM,
            DENSE: self == Case(self.batch, self.classes) and self.logits * self.classes <= DENSE_UP_TO,
        }
        return [name for name, included in takes_part.items() if included]


def head(batch, classes, width, dtype="float32", mask="block", op="head"):
    return Case(batch, classes, dtype, mask, op, width=width)


LARGE_HEAD = head(4096, 300_000, 48)
GROWING_HEADS = [head(512, 100_000, 64), head(512, 1_000_000, 64)]
HEADS = [
    head(128, 1000, 512),
    head(4096, 1000, 64),
    head(1024, 10_000, 128),
    head(1024, 10_000, 128, op="head-none"),
    head(1536, 3000, 1024),
    head(256, 2000, 512, "bfloat16"),
    head(512, 100_000, 64),
]
TUNED = [
    Case(32, 10),
    Case(128, 100, "bfloat16", mask="block"),
    Case(4096, 10),
    Case(4096, 100, mask="block"),
    Case(256, 1000),
    Case(4096, 1000, compile_module=True),
    Case(4096, 1000, "bfloat16"),
    Case(4096, 1000, mask="full"),
    Case(333, 21_841),
    Case(32, 100_000),
    Case(256, 30_000, "bfloat16", mask="column"),
    *(Case(400, 100_000, dtype) for dtype in DTYPES),
    *(Case(512, 1000, op=op) for op in ("smoothing", "mixup", "soft", *OTHER_OPS)),
    Case(64, 128_256, "bfloat16", op="smoothing"),
    Case(4096, 100, mask="full", op="smoothing"),
    Case(4096, 100, mask="full", op="mixup"),
    Case(2**16, 19, op="pixels"),
    Case(2**14, 150, "bfloat16", op="pixels"),
]
# No kernel or threshold was tuned to these.
HELD_OUT = [
    Case(64, 14, "bfloat16", mask="full"),
    Case(1000, 365, mask="groups"),
    Case(1500, 3001, "bfloat16", mask="block"),
    Case(1024, 5003, "float16", op="sliced"),
    Case(600, 32_000, mask="groups"),
    Case(384, 8142, mask="block", op="smoothing"),
    Case(768, 2000, "bfloat16", mask="column", op="mixup"),
    Case(2**15, 80, mask="block", op="pixels"),
    head(777, 21_841, 96, mask="groups"),
]
SPEED = {
    "full": [*TUNED, *HEADS, *HELD_OUT],
    "quick": [Case(32, 10), Case(4096, 1000), Case(512, 1000, op="smoothing")],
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
