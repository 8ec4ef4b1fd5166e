"""The Hugging Face `Trainer`, with `MaskingLoss` as its loss.

The criterion stays outside the model, in a file of its own. So the saved model opens without this library,
and no wrapper (PEFT, FSDP, `nn.DataParallel`) casts, copies or drops the transition.
"""

import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer_utils import TrainOutput, get_last_checkpoint

from masking_fast.backends import reference, value_checks
from masking_fast.io.atomic import write_whole
from masking_fast.loss import MaskingLoss
from masking_fast.mask import Classes, Mask

FILE = "masking_loss.pt"
ALIGNED = ("flaubert", "xlm", "xlnet")  # These can generate, but each position predicts its own label.


class MaskingTrainer(Trainer):
    """`transformers.Trainer` for noisy labels: of texts, images, tokens, or a language model's next token.

    The loss is `trainer.criterion`. It is saved with each checkpoint and by `save_model`, and restored by
    `resume_from_checkpoint` and `load_best_model_at_end`. If `from_pretrained` read the model from such a
    folder, and the classes are the same, the saved mask and transition are the start.

    Args:
        mask: the flips that are expected, as in `MaskingLoss`. By default they are found from the data, which
            is possible for up to 2,048 classes or tokens. For a larger vocabulary, try
            `Mask.from_embeddings(model.get_input_embeddings().weight, k=5)`.
        loss_options: more keywords for `MaskingLoss`, such as `{"weight": class_weights}`.
        args, kwargs: those of `Trainer`.
    """

    model: Any

    def __init__(
        self,
        *args: Any,
        mask: Mask | Classes | None = None,
        loss_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._config: Any = getattr(self.model, "config", None)
        options = {"label_smoothing": self.args.label_smoothing_factor, **(loss_options or {})}
        self._refuse_unsupported(options)
        self.criterion = self._new_criterion(mask, options | {"reduction": "sum"})
        self.compute_loss_func = self._loss  # With one, the Trainer leaves the scale of the loss to us.
        self._encodes = getattr(self._config, "is_encoder_decoder", False)
        generates = hasattr(self.model, "can_generate") and self.model.can_generate()
        self._shifts = generates and not self._encodes and self.model.config.model_type not in ALIGNED

    def _refuse_unsupported(self, options: Mapping[str, Any]) -> None:
        if vars(self).get("compute_loss_func") is not None or "reduction" in options:
            raise ValueError("MaskingTrainer takes no compute_loss_func or reduction: it makes its own loss")
        parallel = getattr(self.accelerator, "parallelism_config", None)
        if parallel is not None and parallel.cp_size * parallel.sp_size > 1:
            raise ValueError("MaskingTrainer does not work with context or sequence parallelism")

    def _new_criterion(self, mask: Mask | Classes | None, options: dict[str, Any]) -> MaskingLoss:
        if not hasattr(self.model, "get_output_embeddings"):
            if mask is None:
                raise ValueError("mask must be given for a model that is not from Transformers")
            return MaskingLoss(mask, **options)
        classes, file = _classes_of(self.model), Path(self._config.name_or_path, FILE)
        saved = _read(file) if self._config.name_or_path and file.is_file() else None
        if saved and not _same_classes(saved["mask"], Mask.identity(classes)):
            saved = None
        criterion = MaskingLoss(mask if mask is not None else saved["mask"] if saved else classes, **options)
        criterion.mask.check_same_classes(Mask.identity(classes), "mask and the model's config")
        if saved and "transition" not in options and _same_classes(saved["mask"], criterion.mask):
            options = options | {"support": criterion.support}
            start = saved["transition"].carried_to(criterion.support)
            return MaskingLoss(criterion.mask, transition=start, **options)
        return criterion

    # The loss

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Tensor]:
        """A step's batches, and the divisor that makes their losses add up to the mean of the whole step."""
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        masses = (self._mass(self._labels(batch)).to(device) for batch in batches)
        total = sum(masses, torch.zeros((), device=device))
        together = self.args.average_tokens_across_devices
        return batches, self.accelerator.reduce(total, "mean") if together else total

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Mapping[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        labels, withheld = self._labels(inputs), {"labels", "shift_labels", "skip_logits"}
        if self._encodes and not {"decoder_input_ids", "decoder_inputs_embeds"} & inputs.keys():
            withheld.remove("labels")  # The model makes its decoder's input from them.
        outputs = model(**{name: value for name, value in inputs.items() if name not in withheld})
        if self.criterion.training != (training := self.model.training):
            self.criterion.train(training)
        loss = self._loss(outputs, labels, num_items_in_batch if training else None)
        return (loss, outputs) if return_outputs else loss

    def _loss(self, outputs: Any, labels: Tensor, num_items_in_batch: Tensor | int | None) -> Tensor:
        if not isinstance(outputs, Mapping) or "logits" not in outputs:
            raise ValueError("the model must return a mapping with the key 'logits'")
        if others := [name for name in outputs if name.endswith("_loss") and name != "aux_loss"]:
            raise ValueError(f"MaskingTrainer cannot add the model's own {', '.join(others)} to its loss")
        logits, soft = outputs["logits"], labels.is_floating_point()
        if logits.dim() > 3 or labels.numel() != (logits.numel() if soft else logits.shape[:-1].numel()):
            raise ValueError(
                f"logits must be [B, C] or [B, T, C] with a label for each row, got {list(logits.shape)} "
                f"and labels of {list(labels.shape)}"
            )
        rows, labels = logits.flatten(0, -2), labels.to(logits.device)
        total, mass = (
            self.criterion(rows, labels.view_as(rows) if soft else labels.flatten()),
            self._mass(labels),
        )
        if (balance := outputs.get("aux_loss")) is not None:  # of a mixture of experts
            total = (
                total + mass * self._config.get_text_config().router_aux_loss_coef * balance.to(total).mean()
            )
        divisor = torch.as_tensor(mass if num_items_in_batch is None else num_items_in_batch).to(total)
        return total / divisor.where(divisor > 0, 1)

    def _labels(self, batch: Mapping[str, Any]) -> Tensor:
        """The label that each row of the logits should predict."""
        if "shift_labels" in batch:
            return batch["shift_labels"]
        if (labels := batch.get("labels")) is None:
            raise ValueError(f"a batch must hold 'labels', got {list(batch)}")
        kind = getattr(self._config, "problem_type", None)
        if kind != "single_label_classification" and (kind or labels.is_floating_point()):
            raise ValueError(
                f"MaskingTrainer needs one class for each sample, got labels of {labels.dtype} and "
                f"problem_type={kind!r}; for soft labels, set the config's problem_type to "
                "'single_label_classification'"
            )
        return F.pad(labels[..., 1:], (0, 1), value=self.criterion.ignore_index) if self._shifts else labels

    def _mass(self, labels: Tensor) -> Tensor:
        """What `nn.CrossEntropyLoss` would divide these labels' summed loss by."""
        criterion, weight = self.criterion, self.criterion.weight
        if labels.is_floating_point():
            return labels.new_full((), labels.shape[:-1].numel(), dtype=torch.float32)
        labels = value_checks.labels(
            labels.flatten().long(), criterion.mask.num_classes, criterion.ignore_index
        )
        live, label = reference.live_labels(labels, criterion.ignore_index)
        return (
            reference.masses(live, label, None if weight is None else weight.to(labels.device)).sum().float()
        )

    # Saving and restoring

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> TrainOutput:
        folder = resume_from_checkpoint
        if self.model_init is not None:
            self.criterion.reset_parameters()
        if folder := get_last_checkpoint(self.args.output_dir) if folder is True else folder:
            self._restore(folder)
        result = super().train(resume_from_checkpoint, *args, **kwargs)
        if self.args.load_best_model_at_end and self.state.best_model_checkpoint is not None:
            self._restore(self.state.best_model_checkpoint)
        return result

    def save_model(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        if self.args.should_save:  # First, since the Trainer may go on to upload the folder.
            criterion, folder = self.criterion, Path(output_dir or self.args.output_dir or "")
            saved = {
                "mask": criterion.mask,
                "transition": criterion.transition(),
                "state": criterion.state_dict(),
            }
            torch.save(saved, content := io.BytesIO())
            folder.mkdir(parents=True, exist_ok=True)
            write_whole(folder / FILE, content.getvalue())
        super().save_model(output_dir, *args, **kwargs)

    def _restore(self, folder: str | Path) -> None:
        if not (file := Path(folder, FILE)).is_file():
            raise ValueError(
                f"{folder} is not a checkpoint of MaskingTrainer, as it has no {FILE}; "
                "to start a new run from its weights, open it with from_pretrained"
            )
        self.criterion.load_state_dict(_read(file)["state"])


def _read(file: Path) -> dict[str, Any]:
    return torch.load(file, map_location="cpu", weights_only=True)


def _classes_of(model: Any) -> Classes:
    """The size of a language model's vocabulary; else the labels' names if they have any, or their number."""
    if (head := model.get_output_embeddings()) is not None:  # A decoder may have a vocabulary of its own.
        return getattr(head, "out_features", None) or model.config.get_text_config().vocab_size
    names = [name for _, name in sorted(model.config.id2label.items())]
    return names if len(set(names)) == len(names) and names[0] != "LABEL_0" else len(names)


def _same_classes(one: Mask, other: Mask) -> bool:
    named = one.classes and other.classes
    return one.classes == other.classes if named else one.num_classes == other.num_classes
