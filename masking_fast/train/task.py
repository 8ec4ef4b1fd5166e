"""From the settings to the task that a method is given: the labels after any noise, and the mask."""

from pathlib import Path

from masking_fast.data.dataset import Dataset
from masking_fast.data.noise import corrupt, named_noise
from masking_fast.data.structures import mask_by_name_or_file, read_taxonomy
from masking_fast.train.method import Task
from masking_fast.train.settings import Settings


def names_a_mask(dataset: Dataset, settings: Settings) -> bool:
    return any((settings.taxonomy, settings.mask, settings.noise, dataset.name))


def set_task(dataset: Dataset, settings: Settings) -> Task:
    given, noise = dataset.train, None
    if settings.noise is not None:
        noise = named_noise(settings.noise, dataset.classes)
        given = given.relabelled(corrupt(given.labels, noise, settings.seed))
    if settings.taxonomy is not None:
        siblings = read_taxonomy(Path(settings.taxonomy), dataset.classes, settings.taxonomy_depth or 1)
        return Task(dataset, given, noise, None, siblings)
    name = settings.mask or settings.noise or dataset.name
    return Task(
        dataset, given, noise, name, None if name is None else mask_by_name_or_file(name, dataset.classes)
    )
