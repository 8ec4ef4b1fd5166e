"""MaskingLoss in the Hugging Face Trainer, on text. A second run on the same folder resumes the first.

python examples/hugging_face.py runs/bert
torchrun --nproc-per-node 2 examples/hugging_face.py runs/bert-two
"""

import argparse
from pathlib import Path

import torch
from torch.utils.data import StackDataset
from transformers import BertConfig, BertForSequenceClassification, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

import masking_fast as mf

CLASSES, WORDS, LENGTH = 4, 8, 6  # each class has WORDS words of its own


def noisy_texts(count, seed):
    """Tokenised texts. In each class but the last, 30% carry the next class's label."""
    generator = torch.Generator().manual_seed(seed)
    true = torch.randint(CLASSES, (count,), generator=generator)
    words = WORDS * true[:, None] + torch.randint(WORDS, (count, LENGTH), generator=generator)
    flipped = torch.rand(count, generator=generator) < 0.3
    return StackDataset(input_ids=1 + words, labels=(true + flipped).clamp(max=CLASSES - 1))  # 0 is padding


def tiny_bert():
    set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = BertConfig(vocab_size=1 + CLASSES * WORDS, num_labels=CLASSES, **sizes)
    return BertForSequenceClassification(config)


def train(out, epochs):
    arguments = TrainingArguments(
        out,
        num_train_epochs=epochs,
        per_device_train_batch_size=32,
        per_device_eval_batch_size=128,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        lr_scheduler_type="constant",
        save_strategy="epoch",
        use_cpu=True,
        ddp_find_unused_parameters=False,
        report_to="none",
        disable_tqdm=True,
    )
    model, texts = tiny_bert(), noisy_texts(1024, seed=0)
    mask = mf.Mask.tridiagonal(CLASSES)  # optional
    trainer = mf.MaskingTrainer(model, arguments, train_dataset=texts, mask=mask)  # was: Trainer
    trainer.train(resume_from_checkpoint=get_last_checkpoint(out) if out.exists() else None)
    return trainer


def evaluate(trainer):
    """The loss of held-out labels, which are as noisy as the rest."""
    return trainer.evaluate(noisy_texts(256, seed=1))["eval_loss"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path, help="the folder for checkpoints")
    parser.add_argument("--epochs", type=int, default=4)
    args = parser.parse_args()
    trainer = train(args.out, args.epochs)
    trainer.accelerator.print(f"held-out loss {evaluate(trainer):.3f}")
    trainer.accelerator.print(trainer.criterion.transition().to_dense().numpy().round(2))
    trainer.accelerator.end_training()
