"""The file of results. Each stage appends a line as soon as it knows something, so a cut loses nothing."""

import json

NAME = "results.jsonl"


def append(folder, kind, **facts):
    with (folder / NAME).open("a", encoding="utf-8") as file:
        file.write(json.dumps({"kind": kind, **facts}) + "\n")


def read(folder, kind):
    lines = map(json.loads, (folder / NAME).read_text(encoding="utf-8").splitlines())
    return [facts for facts in lines if facts.pop("kind") == kind]
