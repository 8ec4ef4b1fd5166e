"""`MaskingPlus`, for long runs and for labels that people got wrong.

The model and the teacher each see their own mild crop, so an image on disk is decoded twice. In long runs of
`fast-cnn` and `wide-cnn` the model's crop is also distorted, which keeps it from memorising. That fades
before the end, so that BatchNorm ends on plain images.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from masking_fast import plus
from masking_fast.data.distortions import distort
from masking_fast.mask import Mask
from masking_fast.ops.estimator import MOST_CLASSES_WITHOUT_MASK
from masking_fast.train.device_model import Classifier
from masking_fast.train.method import Method, target_and_checked
from masking_fast.train.networks import WHITENED
from masking_fast.transition import Transition

# The student's images are distorted only in a run that is long enough to memorise them.
MOST_DISTORTION, EPOCHS = 0.8, (10, 30)  # The strength grows from 0 to that between these lengths of run.
FADE_IN, FADE_OUT = 0.25, 0.15  # As shares of the run: from when the teacher begins, and before the end.


class MaskingPlus(Method):
    uses_mask = True
    learns_mask_up_to = MOST_CLASSES_WITHOUT_MASK
    views = 2
    capturable = True
    takes_checked = True

    def prepare(self, classifier: Classifier) -> None:
        self.plus = plus.MaskingPlus(
            classifier.model, self.task.mask or self.task.dataset.classes, transition=self.task.start
        )
        most = MOST_DISTORTION if classifier.card.model in WHITENED else 0
        self.distortion = float(np.interp(self.epochs, EPOCHS, (0, most)))

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.plus.criterion(logits, *target_and_checked(labels))

    def loss(self, classifier: Classifier, views: Sequence[Tensor], labels: Tensor, done: Any) -> Tensor:
        pixels, over = views[0], torch.as_tensor(done)
        if self.distortion:
            faded = torch.minimum((over - plus.START) / FADE_IN, (1 - over) / FADE_OUT).clamp(0, 1)
            pixels = distort(pixels, self.distortion * faded)
        logits, other_view = classifier(pixels), classifier.inputs(views[1])
        target, checked = target_and_checked(labels)
        with classifier.mixed_precision():
            return self.plus(logits, target, other_view, done, checked)

    def transition(self) -> Transition:
        return self.plus.transition()

    def learned_mask(self) -> Mask | None:
        return self.plus.learned_mask() if self.task.mask is None else None


METHOD = MaskingPlus
