"""What programs rely on in whichever `masking_fast` is imported: names, signatures and command options."""

import dataclasses
import inspect
from importlib import import_module

import typer

import masking_fast as mf
from masking_fast.cli import app
from masking_fast.train.methods import method_names

# What the docs name beyond `__all__`.
OTHERS = [
    "audit.advice.Advice",
    "audit.findings.Findings",
    "train.method.Method",
    "train.method.Task",
    "train.methods.noisy.Noisy",
    "train.models.ModelCard",
    "train.weights.load_classifier",
]


def describe():
    """For each name, its parameters in order. One that can only be given by name starts with `*` or `--`."""
    things = {name: getattr(mf, name) for name in mf.__all__}
    for module, _, name in (path.rpartition(".") for path in OTHERS):
        things[name] = getattr(import_module(f"masking_fast.{module}"), name)
    found = {f"--method {name}": [] for name in method_names()}
    for name, thing in things.items():
        found[name] = parameters(thing)
        if inspect.isclass(thing):
            found |= {
                f"{name}.{member}": parameters(getattr(thing, member, None)) for member in members(thing)
            }
    for name, command in typer.main.get_command(app).commands.items():
        found[f"masking-fast {name}"] = [
            spelling if option.required else f"{spelling}={option.default}"
            for option in command.params
            for spelling in option.opts + option.secondary_opts
        ]
    return {name: " ".join(listed) for name, listed in found.items()}


def members(kind):
    own = [name for base in kind.__mro__ if base.__module__.startswith("masking_fast") for name in vars(base)]
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    return sorted({name for name in own + fields if not name.startswith("_")})


def parameters(thing):
    listed = inspect.signature(thing).parameters.values() if callable(thing) else ()
    return [
        "*" * (each.kind == each.KEYWORD_ONLY)
        + each.name
        + f"={each.default}" * (each.default is not each.empty)
        for each in listed
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
