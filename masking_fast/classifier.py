"""A linear classifier for noisy labels, with scikit-learn's interface."""

import math
import numbers
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from scipy.special import log_softmax, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data
from torch import Tensor

from masking_fast._base.scalars import positive
from masking_fast.audit.findings import MASKING, audit_labels, is_blank
from masking_fast.io.answers import UNCHECKED
from masking_fast.linear.heads import Problem, Rows, cross_validate, search_penalty
from masking_fast.linear.relabel import refit_to_checked
from masking_fast.mask import Mask

_FLOATS = [np.float32, np.float64]


class MaskingClassifier(ClassifierMixin, BaseEstimator):
    """Logistic regression under `MaskingLoss`, as a scikit-learn estimator for dense or sparse features.

    It centres the features and scales them all by one factor, so standardise columns of different units
    first. All folds train at once on the CPU, in `4 · (cv + 1) · features · classes` floats.

    Args:
        mask: the flips that you expect. Its classes are matched by name, or else in the order of `classes_`.
        penalty: the weight of `‖W‖²` beside the summed loss. By default cross-validation chooses it.
        cv: the number of folds.
        max_iter: the Adam steps of each fit, by default 150 to 600.
        random_state: the seed of the folds and the batches.

    Attributes:
        classes_, coef_, intercept_: as in `LogisticRegression`, but two classes get two rows.
        penalty_, n_iter_: as given, or as chosen.
        transition_, findings_: the learned `Transition`, and the `Findings` from each row's out-of-sample
            scores. Their class numbers index `classes_`.
    """

    classes_: np.ndarray
    coef_: np.ndarray
    intercept_: np.ndarray

    def __init__(
        self,
        mask: Mask | None = None,
        *,
        penalty: float | None = None,
        cv: int = 5,
        max_iter: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.mask, self.penalty, self.cv = mask, penalty, cv
        self.max_iter, self.random_state = max_iter, random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def fit(self, X: Any, y: Any, checked: Any = None) -> "MaskingClassifier":
        """`checked` is as long as `y`: the true class where a person has verified it, else None or NaN."""
        if not isinstance(self.cv, numbers.Integral) or self.cv < 2:
            raise ValueError(f"cv must be a number of folds from 2, got {self.cv!r}")
        penalty = self.penalty
        if not (penalty is None or (isinstance(penalty, numbers.Real) and 0 <= penalty < math.inf)):
            raise ValueError(f"penalty must be None or a number from 0, got {penalty!r}")
        steps = None if self.max_iter is None else positive("max_iter", self.max_iter)
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=_FLOATS)
        check_classification_targets(y)
        classes, given = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y must hold at least 2 classes, and has one class: {classes[0]}")
        names, true = _names(classes), _checked_numbers(checked, y, classes)
        mask = _in_order(self.mask, names)
        seed = check_random_state(self.random_state).randint(2**31)

        on_cpu: Any = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
        with on_cpu, torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            problem = Problem.of(
                Rows(X), torch.from_numpy(given), true, mask or names, int(self.cv), steps, seed
            )
            fit = search_penalty(problem) if penalty is None else cross_validate(problem, float(penalty))
            self.findings_ = audit_labels(
                fit.held_out, given, mask, trained_with=MASKING, classes=names, checked=true
            )
            head = refit_to_checked(problem, fit)
        self.classes_, self.penalty_, self.n_iter_ = classes, fit.penalty, problem.steps
        self.transition_ = fit.criterion.transition()
        self.coef_, self.intercept_ = problem.rows.unscaled(head)
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """The logits of the true classes or, for two classes, the second's minus the first's."""
        logits = self._logits(X)
        return logits[:, 1] - logits[:, 0] if logits.shape[1] == 2 else logits

    def predict(self, X: Any) -> np.ndarray:
        likeliest = self._logits(X).argmax(1)
        return self.classes_[likeliest]

    def predict_proba(self, X: Any) -> np.ndarray:
        """`P(true class | input)`, in the order of `classes_`."""
        return softmax(self._logits(X), axis=1)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        return log_softmax(self._logits(X), axis=1)

    def _logits(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "coef_")
        X = validate_data(self, X, accept_sparse="csr", dtype=_FLOATS, reset=False)
        return X @ self.coef_.T + self.intercept_


def _names(classes: np.ndarray) -> list[str]:
    return [str(name) for name in classes.tolist()]


def _checked_numbers(checked: Any, y: np.ndarray, classes: np.ndarray) -> Tensor | None:
    if checked is None:
        return None
    if np.ndim(checked) != 1:
        raise ValueError(f"checked must have one label or None for each row, got {np.ndim(checked)} axes")
    check_consistent_length(y, checked)
    labels = checked.tolist() if hasattr(checked, "tolist") else list(checked)
    number_of = {UNCHECKED: UNCHECKED} | {label: number for number, label in enumerate(classes.tolist())}
    if strays := [label for label in labels if label not in number_of and not is_blank(label)]:
        raise ValueError(
            f"checked has the label {strays[0]!r}, which no row of y has; an unchecked row takes None or NaN"
        )
    true = torch.tensor([number_of.get(label, UNCHECKED) for label in labels], device="cpu")
    return true if (true != UNCHECKED).any() else None


def _in_order(mask: Mask | None, names: list[str]) -> Mask | None:
    """The mask over these classes. A fold may lack some of the mask's."""
    if mask is None:
        return None
    if not isinstance(mask, Mask):
        raise ValueError(f"mask must be a Mask, got {type(mask).__name__}; see Mask.from_dense")
    own = mask.classes or (names if mask.num_classes == len(names) else map(str, range(mask.num_classes)))
    number_of = {name: number for number, name in enumerate(names)}
    place = torch.tensor([number_of.get(name, -1) for name in own], device="cpu")
    if missing := sorted(set(range(len(names))) - set(place.tolist())):
        raise ValueError(f"y has the class {names[missing[0]]!r}, which is not among the mask's classes")
    cells = place[mask.indices().T]
    return Mask.from_pairs(cells[(cells >= 0).all(1)], names)
