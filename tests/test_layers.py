"""Imports point down the table of layers in docs/development.md, and never in a circle."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "masking_fast"
FILES = {path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.py")}


def file_of(module):
    stem = module.removeprefix("masking_fast").replace(".", "/")
    return next(iter(FILES & {f"{stem}.py"[1:], f"{stem}/__init__.py"[1:]}), None)


def imports_of(file):
    """All that can run: also those in a function, and strings for `import_module`."""
    modules, for_types = set(), set()
    for node in ast.walk(ast.parse((PACKAGE / file).read_text(encoding="utf-8"))):
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            for_types.update(node.body)
        elif node in for_types:
            continue
        elif isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            # From the package itself, a name with an underscore is an extension.
            modules |= {name if file_of(name) or "fast._" in name else node.module for name in names}
        elif isinstance(node, ast.Constant) and str(node.value).startswith("masking_fast."):
            modules.add(node.value)
    return {file_of(module) for module in modules if module.startswith("masking_fast")} - {None}


def test_imports_point_one_way():
    page = (ROOT / "docs" / "development.md").read_text(encoding="utf-8")
    rows = page.partition("| layer | files | job |")[2].partition("\n\n")[0].splitlines()[2:]
    cells = [row.split("|")[2] for row in rows]
    listed = {name: depth for depth, cell in enumerate(cells) for name in re.findall("`(.+?)`", cell)}
    assert [name for name in listed if not (PACKAGE / name).exists()] == []
    layer = {file: listed.get(file, listed.get(file.partition("/")[0] + "/")) for file in FILES}
    assert [file for file in FILES if layer[file] is None] == [], "give each file a layer in the table"

    graph = {file: imports_of(file) for file in FILES}
    assert [(file, other) for file in FILES for other in graph[file] if layer[other] < layer[file]] == []
    TopologicalSorter(graph).prepare()
