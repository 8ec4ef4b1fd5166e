"""Runs every example in this process, alone or as a rank, and saves what test_examples.py judges.

The libraries take longer to import than the examples take to train, so one process serves all four.
"""

import contextlib
import gc
import io
import os
import runpy
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from kit.training import samples_seen
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parameters_to_vector

import masking_fast as mf

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
NAMES = ["plain_loop", "timm_mixup", "lightning_module", "hugging_face"]
EPOCHS, BREAK = 2, 1
LABELLED = [4, 1, 0, 3, 2, 4, 4, 1]  # of each four texts, in the step whose gradient is accumulated


class Watch:
    """Finds the criterion wherever a trainer keeps it, and counts the rows that it is given."""

    def __init__(self):
        self.criterion, self.rows = None, {"train": 0, "eval": 0}

    def __enter__(self):
        self.hook = register_module_forward_hook(self.see)
        return self

    def __exit__(self, *error):
        self.hook.remove()
        if dist.is_initialized() and not any(error):
            dist.barrier()  # the first rank's checkpoint is on disk before another looks for it

    def see(self, module, inputs, output):
        if isinstance(module, mf.MaskingLoss):
            self.criterion = module
            self.rows["train" if module.training else "eval"] += len(inputs[0])

    def record(self):
        state = {name: value.clone() for name, value in self.criterion.state_dict().items()}
        return {"state": state, "rows": self.rows, "transition": self.criterion.transition().to_dense()}


def load(name):
    example = runpy.run_path(str(EXAMPLES / f"{name}.py"))
    gc.freeze()  # Each run of a trainer collects garbage, and would go through all that was imported.
    return example


def runs(name):
    example, found = load(name), {}
    for stage, folder, epochs in [
        ("stopped", "broken", BREAK),
        ("resumed", "broken", EPOCHS),
        ("unbroken", "unbroken", EPOCHS),
    ]:
        with Watch() as watch:
            trained = example["train"](Path(name, folder), epochs)
        found[stage] = watch.record()
    with Watch() as watch:
        example["evaluate"](*(trained if isinstance(trained, tuple) else [trained]))
    return found | {"evaluated": watch.record()}


def as_script(name):
    """What the script prints when it takes the unbroken run on to its own four epochs."""
    sys.argv = [name, f"{name}/unbroken"]
    with contextlib.redirect_stdout(io.StringIO()) as printed, Watch() as watch:
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    return watch.record() | {"printed": printed.getvalue()}


def gradients(learn):
    """The next step's gradient: as the Trainer accumulates it, and by hand, in one pass or in turn."""
    from safetensors.torch import load_file
    from transformers import TrainerCallback, TrainingArguments
    from transformers.trainer_utils import get_last_checkpoint

    folder = Path(get_last_checkpoint("hugging_face/unbroken"))
    trained, saved = load_file(folder / "model.safetensors"), torch.load(folder / "masking_loss.pt")
    example, found = load("hugging_face"), {}
    world = dist.get_world_size() if dist.is_initialized() else 1
    texts = example["noisy_texts"](4 * len(LABELLED), seed=2)
    words, labels = texts.datasets["input_ids"], texts.datasets["labels"]
    labels[(torch.arange(4) >= torch.tensor(LABELLED)[:, None]).flatten()] = -100

    def bert():
        model = example["tiny_bert"]()
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        model.load_state_dict(trained)
        return model

    def gradient(model):
        return parameters_to_vector(parameter.grad for parameter in model.parameters())

    class Keep(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **others):
            found["accumulated"] = gradient(model)

    arguments = TrainingArguments(
        "gradients",
        max_steps=1,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=len(LABELLED) // world,
        train_sampling_strategy="sequential",
        max_grad_norm=0,
        save_strategy="no",
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = mf.MaskingTrainer(bert(), arguments, train_dataset=texts, callbacks=[Keep], mask=saved["mask"])
    criterion = trainer.criterion
    criterion.load_state_dict(saved["state"])
    criterion.learn = learn
    trainer.train()

    def by_hand(rows):
        model, alone = bert(), mf.MaskingLoss(criterion.mask, sync=False)
        alone.load_state_dict(saved["state"])
        for some_words, some_labels in zip(words.split(rows), labels.split(rows), strict=True):
            if labelled := (some_labels != -100).sum():
                mean = alone(model(some_words).logits, some_labels)
                (mean * labelled / sum(LABELLED)).backward()
        return gradient(model)

    samples = samples_seen(criterion) - samples_seen(saved["state"])
    return found | {"whole": by_hand(len(texts)), "in turn": by_hand(4 * world), "samples": samples}


def library_checks():
    """The exit status of pytest on that file, and its report."""
    import pytest

    file = Path(__file__).with_name("library_checks.py")
    options = ["-q", "--noconftest", "--disable-plugin-autoload", "-pno:cacheprovider", "--basetemp=checks"]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = pytest.main([str(file), *options])
    return int(status), printed.getvalue()


if __name__ == "__main__":
    gc.disable()  # the imports make millions of objects, and this process is short
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    found = {name: runs(name) for name in NAMES}
    found["gradients"] = {"held": gradients(learn=False), "learning": gradients(learn=True)}
    if dist.is_initialized():
        torch.save(found, f"{dist.get_rank()}.pt")
        dist.destroy_process_group()
    else:
        found["scripts"] = {name: as_script(name) for name in NAMES}
        torch.save(found | {"checks": library_checks()}, "0.pt")
    sys.stdout.flush()
    os._exit(0)  # to unload the libraries in good order takes a second or two
