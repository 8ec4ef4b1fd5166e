"""Saves the features of the real sets: `python -m benchmarks.noise.features TABLES IMAGES OUT [SET…]`.

IMAGES holds the folders cifar10 and cifar100, from which the tables' paths count.
"""

from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
import typer
from PIL import Image
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from transformers import AutoModel, AutoTokenizer

from benchmarks.noise.data import label_tables

COMPONENTS, SIDE, BATCH = 256, 128, 64
IMAGE_MODEL, TEXT_MODEL = "resnet50.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2"


def in_batches(encode, items):
    with torch.inference_mode():
        return torch.cat([encode(items[at : at + BATCH]) for at in range(0, len(items), BATCH)]).numpy()


def of_images(folder, train, test):
    model = timm.create_model(IMAGE_MODEL, pretrained=True, num_classes=0).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))

    def encode(paths):
        pixels = torch.from_numpy(np.stack([Image.open(folder / path).convert("RGB") for path in paths]))
        images = F.interpolate(pixels.permute(0, 3, 1, 2) / 255, SIDE, mode="bilinear")
        return model((images - mean) / std).sqrt()

    train, test = (in_batches(encode, list(table["path"])) for table in (train, test))
    reduce = PCA(COMPONENTS, random_state=0)
    return reduce.fit_transform(train), reduce.transform(test)


def of_english(train, test):
    tokenizer, model = AutoTokenizer.from_pretrained(TEXT_MODEL), AutoModel.from_pretrained(TEXT_MODEL).eval()

    def encode(texts):
        batch = tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
        return F.normalize((model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1))

    return [in_batches(encode, list(table["text"])) for table in (train, test)]


def of_characters(train, test):
    grams = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5))
    reduce = make_pipeline(grams, TruncatedSVD(COMPONENTS, random_state=0))
    return reduce.fit_transform(train["text"]), reduce.transform(test["text"])


def main(tables: Path, images: Path, out: Path, sets: list[str] | None = typer.Argument(None)):  # noqa: B008
    makers = {
        "cifar10": lambda: of_images(images / "cifar10", *label_tables("worst", tables)),
        "cifar100n_25": lambda: of_images(images / "cifar100", *label_tables("cifar100n_25", tables)),
        "noisyag": lambda: of_english(*label_tables("noisyag", tables)),
        "trec": lambda: of_english(*label_tables("trec", tables)),
        "hausa": lambda: of_characters(*label_tables("hausa", tables)),
    }
    out.mkdir(parents=True, exist_ok=True)
    for name in sets or makers:
        for part, features in zip(("train", "test"), makers[name](), strict=True):
            np.save(out / f"{name}-{part}.npy", features.astype(np.float32))


if __name__ == "__main__":
    typer.run(main)
