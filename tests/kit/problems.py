"""Random problems. A problem is the keyword arguments of an op, so `op(**problem)` runs it."""

import torch

from kit import masks

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
DIFFERENTIABLE = (
    "logits",
    "features",
    "head_weight",
    "head_bias",
    "transition_logits",
    "target",
    "leak",
    "s",
)

# What can be switched on in `draw`, each a path of its own through the kernels.
ELBO_FEATURES = {
    "plain": {},
    "leak": {"leak": 0.1},
    "tensor-leak": {"leak": 0.1, "tensor_leak": True},
    "per-sample": {"per_sample": True, "leak": 0.05, "tensor_leak": True},
    "wider-support": {"wider": True, "structure_weight": 0.1},
    "per-sample-structure": {"per_sample": True, "wider": True, "structure_weight": 0.1},
}
LOSS_FEATURES = ELBO_FEATURES | {
    "weighted": {"weighted": True, "ignored": 0.3, "leak": 0.02},
    "smoothed": {"label_smoothing": 0.1},
    "soft": {"soft": True},
    "smoothed-with-all": {
        "label_smoothing": 0.2,
        "weighted": True,
        "ignored": 0.3,
        "leak": 0.1,
        "tensor_leak": True,
        "wider": True,
    },
    "soft-with-all": {
        "soft": True,
        "label_smoothing": 0.2,
        "weighted": True,
        "leak": 0.1,
        "tensor_leak": True,
        "per_sample": True,
        "wider": True,
    },
}


def draw(
    mask,
    batch,
    *,
    dtype=torch.float32,
    device="cpu",
    seed=0,
    scale=2.0,
    positions=(),
    per_sample=False,
    soft=False,
    weighted=False,
    ignored=0.0,
    wider=False,
    tensor_leak=False,
    **options,
):
    """Arguments for `masking_loss`. `options` pass through to it."""
    generator = torch.Generator().manual_seed(seed)
    precise = torch.promote_types(dtype, torch.float32)
    classes = mask.num_classes

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=precise)

    if wider:
        options["support"] = mask | masks.scattered_groups(classes, 4)
    support = options.get("support", mask)
    if soft:
        target = normal(batch, classes, *positions).softmax(1)
    else:
        # Labels of random cells, so that the few labels with many sources come up often.
        target = support.indices()[1][torch.randint(support.nnz, (batch, *positions), generator=generator)]
        dropped = torch.rand(target.shape, generator=generator) < ignored
        target = target.long().masked_fill(dropped, options.get("ignore_index", -100))
    if weighted:
        options["weight"] = normal(classes).sigmoid() + 0.5
    if tensor_leak:
        options["leak"] = torch.tensor(options.get("leak", 0.0), dtype=precise)
    problem = {
        "logits": (scale * normal(batch, classes, *positions)).to(dtype),
        "target": target,
        "transition_logits": normal(batch, support.nnz) if per_sample else normal(support.nnz),
        "mask": mask,
        **options,
    }
    return map_tensors(lambda tensor: tensor.to(device), problem)


def for_product(problem):
    """The arguments that `transition_product` takes."""
    return {
        name: problem[name] for name in ("logits", "transition_logits", "mask", "leak") if name in problem
    }


def map_tensors(function, problem):
    return {name: function(value) if torch.is_tensor(value) else value for name, value in problem.items()}


def in_float64(problem):
    return map_tensors(lambda t: t.to("cpu", torch.float64 if t.is_floating_point() else t.dtype), problem)


def leaves(problem):
    """Fresh leaves over the same memory, for each argument that can take a gradient."""
    return {
        name: problem[name].detach().requires_grad_()
        for name in DIFFERENTIABLE
        if torch.is_tensor(problem.get(name)) and problem[name].is_floating_point()
    }


def as_function(op, problem):
    """`op` as a function of its differentiable tensors alone, and those tensors."""
    inputs = leaves(problem)
    return lambda *tensors: op(**problem | dict(zip(inputs, tensors, strict=True))), tuple(inputs.values())
