"""Writes api.md from the docstrings, and the options and methods in command.md from the command itself.

python docs/make_reference.py
"""

import ast
import inspect
import re
from importlib import import_module
from pathlib import Path
from types import FunctionType

import typer

import masking_fast as mf
from masking_fast.audit.advice import Advice
from masking_fast.audit.findings import Findings
from masking_fast.audit.share import WrongShare
from masking_fast.cli import RECIPE, app
from masking_fast.train import methods

DOCS = Path(__file__).parent
RESULTS = [Findings, Advice, WrongShare]  # Users get these, and never build one.
SECTIONS = {
    "Losses": [mf.MaskingLoss, mf.MaskingPlus, mf.LinearMaskingLoss, mf.ShardedLinearMaskingLoss],
    "Masks and transitions": [mf.Mask, mf.Transition],
    "For other libraries": [mf.MaskingClassifier, "MaskingTrainer"],
    "The audit": [mf.audit_labels, mf.advise_from_trusted, *RESULTS],
    "Functional ops, for a transition that you train yourself": [
        mf.masking_loss,
        mf.linear_masking_loss,
        mf.masked_elbo,
        mf.transition_product,
        mf.tempered_sigmoid,
        mf.transition_structure,
    ],
    "Back ends": [mf.backend],
}
INTERNAL = {"layout", "digest", "check_same_classes"}  # They are public only to the rest of the package.
MEMBER_KINDS = FunctionType, classmethod, property
API_HEAD = """# API

<!-- Written by make_reference.py: edit the docstrings. -->

Every name is in `masking_fast`. [The maths](maths.md#terms) defines the terms."""


def call(name, function):
    """The signature, without annotations."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return f"`{name}{inspect.Signature(parameters)}`"


def blocks(docstring):
    """A Google-style docstring as Markdown: paragraphs, and a list for each section."""
    for block in inspect.cleandoc(docstring).split("\n\n"):
        title, *items = (" ".join(item.split()) for item in re.split(r"\n {4}(?! )", block))
        if title == "Returns:":
            yield f"Returns {items[0][0].lower()}{items[0][1:]}"
        elif items:
            named = (item.split(": ", 1) for item in items)
            yield from ["Attributes:"] * (title == "Attributes:")
            yield "\n".join(f"- `{names.replace(', ', '`, `')}`: {said}" for names, said in named)
        else:
            yield title


def members(cls):
    """The documented methods and properties, as list items. Those of a base are listed once."""
    for owner in cls.__mro__ if cls is mf.MaskingLoss else [cls]:
        for name, raw in vars(owner).items():
            is_public = owner.__module__.startswith("masking_fast") and name[0] != "_"
            if is_public and name not in INTERNAL and isinstance(raw, MEMBER_KINDS) and raw.__doc__:
                parts = list(blocks(raw.__doc__))
                lists = [part for part in parts if part.startswith("- ")]
                said = " ".join(part for part in parts if part not in lists)
                head = f"`{name}`" if isinstance(raw, property) else call(name, getattr(cls, name))
                yield "\n  ".join([f"- {head}: {said}", *"\n".join(lists).splitlines()])


def entry(thing):
    yield f"### {thing.__name__}"
    if thing not in (mf.Mask, *RESULTS):
        yield call(thing.__name__, thing.__init__ if inspect.isclass(thing) else thing)
    yield from blocks(thing.__doc__)
    if inspect.isclass(thing) and (listed := list(members(thing))):
        yield from ["Members:", "\n".join(listed)]


def entry_from_source(name):
    """For a class of hugging_face.py, since importing Transformers takes seconds."""
    module = ast.parse((DOCS.parent / "masking_fast/hugging_face.py").read_text(encoding="utf-8"))
    [cls] = [node for node in module.body if getattr(node, "name", None) == name]
    [arguments] = [node.args for node in cls.body if getattr(node, "name", None) == "__init__"]
    for node in ast.walk(arguments):
        node.annotation = None
    yield from [f"### {name}", f"`{name}({ast.unparse(arguments).removeprefix('self, ')})`"]
    yield from blocks(ast.get_docstring(cls))


def api():
    parts = [API_HEAD]
    for title, things in SECTIONS.items():
        parts.append(f"## {title}")
        for thing in things:
            parts += entry_from_source(thing) if isinstance(thing, str) else entry(thing)
    return "\n\n".join(parts) + "\n"


def option(parameter):
    is_argument = parameter.param_type_name == "argument"
    names = [parameter.metavar] if is_argument else [*parameter.opts, *parameter.secondary_opts]
    if parameter.secondary_opts and parameter.default is False:
        names.pop()
    value = f" {parameter.metavar}" if parameter.metavar and not is_argument else ""
    default = parameter.show_default if isinstance(parameter.show_default, str) else parameter.default
    if parameter.secondary_opts and default is True:
        default = "on"
    said = "" if default is None or default is False or default == RECIPE else f" Default: {default}."
    return f"- `{'`, `'.join(names)}{value}`: {parameter.help}{said}"


def commands():
    """An option that reads as one of `train`'s is only named."""
    found = typer.main.get_command(app).commands
    of_train = {option(parameter) for parameter in found["train"].params}
    for name, command in found.items():
        shared = [each for each in command.params if name != "train" and option(each) in of_train]
        lines = [option(each) for each in command.params if each not in shared]
        if shared:
            lines.append(f"- As in `train`: {', '.join(f'`{each.opts[0]}`' for each in shared)}.")
        yield f"## {name}\n\n{command.help}\n\n" + "\n".join(lines)


def method_list():
    for name in methods.method_names():
        module = import_module(f"{methods.__name__}.{name.replace('-', '_')}")
        yield f"- `{name}`: {module.__doc__.splitlines()[0]}"


def command_page():
    parts = {"commands": "\n\n".join(commands()), "methods": "\n".join(method_list())}
    page = (DOCS / "command.md").read_text(encoding="utf-8")
    marked = r"(<!-- (\w+): [^>]*>).*?(<!-- end -->)"
    return re.sub(marked, lambda m: f"{m[1]}\n\n{parts[m[2]]}\n\n{m[3]}", page, flags=re.DOTALL)


def pages():
    return {"api.md": api(), "command.md": command_page()}


if __name__ == "__main__":
    for name, page in pages().items():
        (DOCS / name).write_text(page, encoding="utf-8")
