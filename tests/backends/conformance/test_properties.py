"""Random mixtures of masks, shapes and options, and laws that hold for all of them."""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st
from kit import masks
from kit.compare import check
from kit.problems import DTYPES, for_product

import masking_fast as mf

random_masks = st.builds(
    masks.random, st.integers(1, 70), st.sampled_from([0, 0.05, 0.3, 1]), st.integers(0, 9)
)
batches = st.integers(1, 40)
COMMON = {
    "dtype": st.sampled_from(DTYPES),
    "seed": st.integers(0, 1000),
    "scale": st.sampled_from([0.0, 1.0, 3.0]),
    "per_sample": st.booleans(),
    "leak": st.sampled_from([0.0, 1e-4, 0.02, 0.9]),
    "tensor_leak": st.booleans(),
}
LOSS = {
    "soft": st.booleans(),
    "weighted": st.booleans(),
    "wider": st.booleans(),
    "ignored": st.sampled_from([0.0, 0.3]),
    "label_smoothing": st.sampled_from([0.0, 0.0, 0.1, 1.0]),
    "structure_weight": st.sampled_from([0.0, 1e-3, 0.05]),
    "reduction": st.sampled_from(["none", "sum", "mean"]),
}


@given(mask=random_masks, batch=batches, options=st.fixed_dictionaries(COMMON | LOSS))
def test_masking_loss_matches_the_reference(draw, mask, batch, options):
    check(mf.masking_loss, draw(mask, batch, **options))


@given(
    mask=random_masks,
    batch=batches,
    options=st.fixed_dictionaries(COMMON | LOSS | {"scale": st.sampled_from([10.0, 40.0, 150.0])}),
    spread=st.sampled_from([1.0, 30.0]),
    holes=st.booleans(),
)
def test_values_whose_probabilities_underflow(draw, mask, batch, options, spread, holes):
    problem = draw(mask, batch, **options | {"tensor_leak": False})  # Its gradient, 1/P, would overflow.
    problem["transition_logits"] *= spread
    if holes:
        true, given = problem.get("support", mask).indices()
        problem["transition_logits"][..., (true != given) & (given % 2 == 0)] = -math.inf
        problem["logits"][:, 1::3] = -math.inf
    check(mf.masking_loss, problem, slack=options["scale"], negligible=1e-12)


@given(mask=random_masks, batch=batches, options=st.fixed_dictionaries(COMMON))
def test_the_elbo_is_one_cell_of_the_product_and_the_leak_bounds_it(draw, mask, batch, options):
    problem = draw(mask, batch, structure_weight=0.0, **options)
    log_p = check(mf.transition_product, for_product(problem))["value"]
    elbo = mf.masked_elbo(**problem)
    torch.testing.assert_close(elbo, log_p.gather(1, problem["target"][:, None])[:, 0])
    assert elbo.max() <= 1e-6
    if options["leak"]:
        assert -elbo.min() <= math.log(mask.num_classes / options["leak"]) + 1e-5
