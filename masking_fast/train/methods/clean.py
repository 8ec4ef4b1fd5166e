"""Cross-entropy on the `clean_train` split, or on the labels before `--noise` and `--labels`."""

from masking_fast._base.errors import InputError
from masking_fast.data.clothing1m import CLOTHING1M
from masking_fast.data.dataset import Split
from masking_fast.train.methods.noisy import Noisy


class Clean(Noisy):
    def split(self) -> Split:
        dataset = self.task.dataset
        if dataset.clean is None and dataset.name == CLOTHING1M:
            raise InputError(
                "the clean method needs Clothing1M's clean training list, and this copy has none"
            )
        return dataset.clean or dataset.train.relabelled(dataset.train.original_labels())


METHOD = Clean
