"""The paper's four comparisons, the runs that each is made of, and the budgets to run them at."""

from dataclasses import dataclass, replace
from pathlib import Path

from masking_fast.train.settings import Settings


@dataclass(frozen=True)
class Variant:
    """One row of the table. `published_as` is the paper's method that it stands beside.

    With `twice`, it has double the epochs: as many as a correction has together with its noisy run.
    """

    method: str
    estimate: str | None = None
    published_as: str | None = None
    twice: bool = False

    def settings(self, base: Settings, noisy_run: Path) -> Settings:
        return replace(
            base,
            method=self.method,
            estimate=self.estimate,
            noisy_run=self.estimate and str(noisy_run),
            noise=None if self.method == "clean" else base.noise,
            epochs=base.epochs and base.epochs * (2 if self.twice else 1),
        )


VARIANTS = {
    "noisy": Variant("noisy", published_as="noisy"),
    "mean-teacher": Variant("mean-teacher"),
    "vat": Variant("vat"),
    "mentornet": Variant("mentornet"),
    "f-correction-anchor": Variant("f-correction", "anchor", "F-correction"),
    "f-correction-percentile": Variant("f-correction", "percentile"),
    "s-adaptation-anchor": Variant("s-adaptation", "anchor", "S-adaptation"),
    "s-adaptation-percentile": Variant("s-adaptation", "percentile"),
    "masking-gan": Variant("masking-gan", "anchor", "MASKING"),
    "masking-elbo": Variant("masking-elbo"),
    "masking": Variant("masking", published_as="MASKING"),
    "masking-twice": Variant("masking", twice=True),
    "masking-plus": Variant("masking-plus"),
    "oracle": Variant("oracle"),
    "clean": Variant("clean", published_as="clean"),
}

CIFAR_BUDGETS = {
    "small": Settings(model="tiny-cnn", epochs=6),
    "paper": Settings(model="paper-cnn", epochs=384, batch_size=128),  # 150,000 steps
}
CLOTHING1M_BUDGETS = {
    "small": Settings(model="resnet18", pretrained=True, image_size=64, epochs=2, train_limit=10_000),
    "paper": Settings(batch_size=32, learning_rate=1e-4),  # The rest is the data's own recipe.
}
BUDGETS = tuple(CIFAR_BUDGETS)


@dataclass(frozen=True)
class Comparison:
    """`accuracies` are in percent, in the order of `PUBLISHED`. `data` is None if there is no download."""

    title: str
    data: str | None
    classes: int
    noise: str | None
    budgets: dict[str, Settings]
    accuracies: tuple[float, ...]
    source: str

    def published(self, variant: str) -> float | None:
        name = VARIANTS[variant].published_as
        return None if name is None else self.accuracies[PUBLISHED.index(name)]

    def variants(self, budget: str) -> list[str]:
        """The oracle needs a known transition. Only a small budget ends while more epochs still help."""
        return [
            name
            for name, variant in VARIANTS.items()
            if (name != "oracle" or self.noise is not None) and (budget == "small" or not variant.twice)
        ]


PUBLISHED = ("noisy", "F-correction", "S-adaptation", "MASKING", "clean")
_CURVES = "read off the curves of Han et al. (2018), to about 0.5 points"

COMPARISONS = {
    "cifar10-column": Comparison(
        "CIFAR-10, column noise",
        "cifar10",
        10,
        "column",
        CIFAR_BUDGETS,
        (62.5, 72.3, 73.7, 75.3, 85.3),
        _CURVES,
    ),
    "cifar10-tridiagonal": Comparison(
        "CIFAR-10, tri-diagonal noise",
        "cifar10",
        10,
        "tridiagonal",
        CIFAR_BUDGETS,
        (68.0, 54.2, 54.5, 81.9, 85.3),
        _CURVES,
    ),
    "cifar100-block": Comparison(
        "CIFAR-100, block noise",
        "cifar100",
        100,
        "block",
        CIFAR_BUDGETS,
        (47.8, 50.6, 52.7, 55.8, 57.3),
        _CURVES,
    ),
    "clothing1m": Comparison(
        "Clothing1M",
        None,
        14,
        None,
        CLOTHING1M_BUDGETS,
        (68.9, 69.8, 70.3, 71.1, 75.2),
        "from Han et al. (2018)",
    ),
}
