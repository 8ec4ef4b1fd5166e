"""Scores for very many classes, a chunk of rows at a time: making them, and finding the largest."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

LEAST_ROWS = 96
ROWS_PER_CELL = 8  # of the mean row of a support, since a loss pays O(nnz) for each chunk
# For the CPU and for a GPU: the logits that hide a chunk's overhead, and the rows that fill a product.
LEAST_LOGITS, AMPLE_ROWS = (2**21, 2**26), (512, 4096)
LEAST_FOLDED = 8192  # classes; shorter rows are quicker unfolded
MOST_EMULATED = 2**20  # multiplications; with more, a head is fused for the sake of float32 products
_IN_CACHE = 2**19
_INSTRUCTIONS = {torch.bfloat16: "avx512_bf16", torch.float16: "avx512_fp16"}
_EMULATED = [
    dtype for dtype, name in _INSTRUCTIONS.items() if torch.cpu.get_capabilities().get(name) is False
]


def is_emulated(head_weight: Tensor) -> bool:
    """Whether the CPU lacks products in its dtype. Torch's are then up to 40 times slower than in float32."""
    return head_weight.is_cpu and head_weight.dtype in _EMULATED


def least_rows(head_weight: Tensor) -> int:
    """Those whose logits hide the overhead of a chunk."""
    return LEAST_LOGITS[int(not head_weight.is_cpu)] // len(head_weight)


def most_rows(head_weight: Tensor, nnz: int = 0) -> int:
    """Of a chunk. Each reads the head and adds to its gradient, so a wide head has more."""
    (classes, width), on_gpu = head_weight.shape, int(not head_weight.is_cpu)
    for_products = min(2 * width, AMPLE_ROWS[on_gpu]) * (2 if head_weight.element_size() == 2 else 1)
    return max(LEAST_ROWS, least_rows(head_weight), ROWS_PER_CELL * nnz // classes, for_products)


def split(rows: int, most: int) -> list[slice]:
    """Chunks of even sizes, the first being the largest."""
    size = -(-rows // max(-(-rows // most), 1))
    return [slice(top, min(top + size, rows)) for top in range(0, rows, max(size, 1))]


class Products:
    """A chunk's matrix products, by torch. A back end may have its own. What they write is contiguous."""

    def head_logits(
        self, features: Tensor, head_weight: Tensor, head_bias: Tensor | None, out: Tensor
    ) -> None:
        if is_emulated(head_weight):
            features = features.float()
            for piece in _in_cache(features, head_weight):
                wide = features.new_empty(len(features), piece.stop - piece.start)
                bias = None if head_bias is None else head_bias[piece].float()
                self.head_logits(features, head_weight[piece].float(), bias, wide)
                out[:, piece] = wide
        elif head_bias is None:
            torch.mm(features, head_weight.T, out=out)
        else:
            torch.addmm(head_bias, features, head_weight.T, out=out)

    def head_gradients(
        self, grad_logits: Tensor, features: Tensor, head_weight: Tensor, out: list[Tensor | None], adds: bool
    ) -> None:
        """From the gradient in the logits: those in the features, the weight and the bias, where not None.

        If it `adds`, the last two are added to what is there.
        """
        in_features, in_weight, in_bias = out
        if is_emulated(head_weight):
            features = features.float()
            for piece in _in_cache(features, head_weight):
                wide, weight = grad_logits[:, piece].float(), head_weight[piece].float()
                if in_features is not None:
                    _add_product(in_features, wide, weight, first=not piece.start)
                in_head = [None if total is None else total[piece] for total in (in_weight, in_bias)]
                self.head_gradients(wide, features, weight, [None, *in_head], adds)
            return
        if in_features is not None:
            in_features.copy_(grad_logits @ head_weight)
        if in_weight is not None:
            _add_product(in_weight, grad_logits.T, features, first=not adds)
        if in_bias is not None and grad_logits.is_cuda:  # there a product with one row is slower than a sum
            (in_bias.add_ if adds else in_bias.copy_)(grad_logits.sum(0, dtype=in_bias.dtype))
        elif in_bias is not None:
            _add_product(
                in_bias[None], grad_logits.new_ones(1, len(grad_logits)), grad_logits, first=not adds
            )


TORCH = Products()


def logits(
    features: Tensor,
    head_weight: Tensor,
    head_bias: Tensor | None,
    buffer: Tensor | None = None,
    products: Products = TORCH,
) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk's rows and their logits. All lie in `buffer`, whose length is that of the first chunk."""
    pieces = split(len(features), most_rows(head_weight) if buffer is None else len(buffer))
    if buffer is None:
        buffer = features.new_empty(pieces[0].stop if pieces else 0, len(head_weight))
    for rows in pieces:
        out = buffer[: rows.stop - rows.start]
        products.head_logits(features[rows], head_weight, head_bias, out)
        yield rows, out


def pull_back(
    grad_logits: Tensor,
    rows: slice,
    features: Tensor,
    head_weight: Tensor,
    gradients: list[Tensor | None],
    products: Products = TORCH,
) -> None:
    """Takes in one chunk's part of the gradients in all the features, the weight and the bias."""
    in_features, *in_head = gradients
    out = [None if in_features is None else in_features[rows], *in_head]
    products.head_gradients(grad_logits, features[rows], head_weight, out, rows.start > 0)


def _in_cache(features: Tensor, head_weight: Tensor) -> list[slice]:
    """Runs of classes whose weights and logits stay in cache as float32."""
    return split(len(head_weight), max(_IN_CACHE // max(*features.shape, 1), 256))


def _add_product(total: Tensor, left: Tensor, right: Tensor, *, first: bool) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=0 if first else 1)
        return
    # 16-bit products are summed in float32: by cuBLAS itself, or on the CPU in pieces that stay in its cache.
    if total.is_cuda:
        torch.addmm(total, left, right, total.dtype, beta=0 if first else 1, out=total)
        return
    for piece in split(len(total), max(_IN_CACHE // total.shape[1], 1) if total.is_cpu else len(total)):
        (total[piece].copy_ if first else total[piece].add_)(left[piece] @ right)


def top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`scores.topk(k, 1)`. Fold a row into a table: they lie in the k columns with the largest maxima."""
    rows, classes = scores.shape
    width = math.isqrt(classes * k)
    if width < 4 * k or classes < LEAST_FOLDED:
        return scores.topk(k, 1)
    end = classes // width * width
    best = scores[:, :end].unflatten(1, (-1, width)).amax(1).topk(k, 1, sorted=False).indices
    down, rest = (torch.arange(*span, device=scores.device) for span in ([0, end, width], [end, classes]))
    candidates = torch.cat([(best[:, None] + down[:, None]).flatten(1), rest.expand(rows, -1)], 1)
    values, places = scores.gather(1, candidates).topk(k, 1)
    return values, candidates.gather(1, places)
