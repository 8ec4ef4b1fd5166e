"""The examples in the docs run as they stand, and the docs name what exists."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import typer
from kit.trainer import metrics_of, rows_of, succeed, write_images
from kit.training import samples_seen
from PIL import Image

import masking_fast as mf
from masking_fast.cli import app
from masking_fast.train import methods

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
FENCE = re.compile(r"```(\w+)\n(.*?)```", flags=re.DOTALL)
COMMANDS = typer.main.get_command(app).commands
CLASSES, FLIPS = ["car", "cat", "dog", "truck"], {"cat": "dog", "truck": "car"}


def text(page):
    return PAGES[page].read_text(encoding="utf-8").replace(" \\\n", " ")  # A command is one line.


def examples(page, language="python"):
    return [code for kind, code in FENCE.findall(text(page)) if kind == language]


def run(example, **names):
    exec(example, names)
    return names


# The tutorial


def write_photos():
    """Each file is named after its true class. In training, a third of the cats and trucks are misfiled."""
    for split, count in (("train", 576), ("test", 16)):
        paths, labels = [], [row % len(CLASSES) for row in range(count)]
        for row, label in enumerate(labels):
            true = CLASSES[label]
            given = FLIPS.get(true, true) if split == "train" and row % 3 == 0 else true
            paths.append(f"{split}/{given}/{true}-{row}.png")
        write_images(Path("photos"), paths, labels, side=4, blur=2)


def is_misfiled(path):
    return not Path(path).name.startswith(f"{Path(path).parent.name}-")


def flips_of(mask):
    return {(CLASSES[true], CLASSES[given]) for true, given in mask.indices().T.tolist() if true != given}


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    """Follows the tutorial from top to bottom. Gives its folder, and the names that its Python leaves."""
    folder, names = tmp_path_factory.mktemp("tutorial"), {}
    with pytest.MonkeyPatch.context() as patch, torch.random.fork_rng(devices=[]):
        patch.chdir(folder)
        torch.manual_seed(0)
        write_photos()
        for language, code in FENCE.findall(text("tutorial.md")):
            if language == "python":
                exec(code, names)
            elif language == "csv":
                Path("flips.csv").write_text(code)
            else:
                for program, *arguments in map(shlex.split, code.splitlines()):
                    {"masking-fast": succeed, "cp": shutil.copy}[program](*arguments)
    return folder, names


@pytest.fixture
def tutorial(followed, monkeypatch):
    monkeypatch.chdir(followed[0])
    return followed[1]


@pytest.mark.parametrize("file", ["runs/first/mask.csv", "proposed.csv"])
def test_the_tutorial_proposes_the_planted_flips(tutorial, file):
    assert flips_of(mf.Mask.from_file(file, CLASSES)) == set(FLIPS.items())


@pytest.mark.parametrize("folder", ["runs/first", "runs/reviewed", "runs/corrected", "audit"])
def test_the_tutorials_commands_list_the_misfiled_images_first(tutorial, folder):
    assert all(is_misfiled(row["sample"]) for row in rows_of(Path(folder, "suspects.csv"))[:20])
    assert "data:image/jpeg" in Path(folder, "report.html").read_text(encoding="utf-8")


def test_the_tutorial_predicts_as_its_run_did(tutorial):
    right = [row["predicted"] == Path(row["sample"]).parent.name for row in rows_of(Path("predictions.csv"))]
    assert (len(right), np.mean(right)) == (16, metrics_of(Path("runs/corrected"))["test_accuracy"])


def test_the_tutorials_loop_lists_the_misfiled_images_first(tutorial):
    assert all(is_misfiled(tutorial["data"].samples[row][0]) for row in tutorial["findings"].suspects[:20])


def test_the_saved_classifier_names_a_cat(tutorial, capsys):
    pixels = np.array(Image.open(next(Path("photos/test/cat").iterdir())))
    Image.fromarray(pixels).resize((64, 48)).save("cat.jpg")
    run(examples("command.md")[0])
    assert capsys.readouterr().out == "cat\n"


def test_the_new_method_trains(tutorial, tmp_path, monkeypatch):
    (tmp_path / "smoothed.py").write_text(examples("development.md")[0])
    monkeypatch.setattr(methods, "__path__", [*methods.__path__, str(tmp_path)])
    succeed("train", "photos", "--out", tmp_path / "run", "--method", "smoothed", "--epochs", 1)
    del sys.modules[f"{methods.__name__}.smoothed"]
    assert metrics_of(tmp_path / "run")["method"] == "smoothed"


# The other examples

CHECKED = {
    "README.md": 1,
    "masking-plus.md": 1,
    "api.md": 2,
    "audit.md": 1,
    "checked-labels.md": 2,
    "command.md": 1,
    "development.md": 1,
    "many-classes.md": 2,
}


def test_every_example_has_a_test_of_its_own():
    """Those of the tutorial and of the other trainers are run whole, above."""
    counts = {page: len(examples(page)) for page in set(PAGES) - {"tutorial.md", "trainers.md"}}
    assert {page: count for page, count in counts.items() if count} == CHECKED


def test_the_readme_example_is_a_loss():
    logits = torch.zeros(4, 10, requires_grad=True)
    criterion = run(examples("README.md")[0])["criterion"]
    criterion(logits, torch.arange(4)).backward()
    assert logits.grad.argmin(1).tolist() == [0, 1, 2, 3]
    assert samples_seen(criterion) == 4


def test_the_module_example_learns_from_its_batch():
    assert samples_seen(run(examples("api.md")[0])["criterion"]) == pytest.approx(64)


def test_the_mask_example_allows_one_way_flips():
    dense = run(examples("api.md")[1])["mask"].to_dense()
    assert dense[0, 1]
    assert not dense[1, 0]


def test_the_audit_example_ranks_every_sample():
    assert sorted(run(examples("audit.md")[0])["findings"].suspects.tolist()) == list(range(1000))


def test_the_examples_of_checked_labels_count_them_and_find_the_wrong_ones():
    loop, pipeline = map(run, examples("checked-labels.md"))
    assert loop["criterion"].checked[:100].sum() == 2
    assert sorted(pipeline["suspects"].tolist()) == [38, 39]


def test_the_example_of_many_classes_learns_and_predicts():
    names = run(examples("many-classes.md")[0])
    assert samples_seen(names["head"]) == pytest.approx(256)
    assert names["classes"].shape == (256, 5)


def test_the_example_of_a_split_head_learns_on_one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    given = {"torch": torch, "mf": mf, "device": torch.device("cpu"), "world_size": 1}
    given |= {"mask": mf.Mask.block(20, 5), "backbone": torch.nn.Linear(3, 512)}
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        names = run(examples("many-classes.md")[1], images=torch.randn(8, 3), labels=torch.arange(8), **given)
    finally:
        dist.destroy_process_group()
    assert samples_seen(names["head"]) == pytest.approx(8)
    assert given["backbone"].weight.grad.any()


def test_the_examples_of_other_trainers_are_lines_of_the_programs_that_are_tested():
    def lines(code):
        return [line for raw in code.splitlines() if (line := raw.partition("#")[0].strip(" ."))]

    programs = re.findall(r"^From \[(examples/\w+\.py)\]", text("trainers.md"), flags=re.MULTILINE)
    for program, example in zip(programs, examples("trainers.md"), strict=True):
        rest = iter(lines((ROOT / program).read_text(encoding="utf-8")))
        assert [line for line in lines(example) if line not in rest] == []


# Commands, options and links


def parse(name, *arguments):
    return COMMANDS[name].make_context(name, list(arguments)).params


def test_every_command_that_is_shown_parses():
    pattern = r"^ *(?:masking-fast|(?:torchrun .*)?-m masking_fast) ([^[\n]*)"
    lines = [line for page in PAGES for line in re.findall(pattern, text(page), flags=re.MULTILINE)]
    assert len(lines) > 15
    for line in lines:
        parse(*shlex.split(line, comments=True))


def test_the_settings_file_is_read(tmp_path):
    (tmp_path / "settings.toml").write_text(examples("command.md", "toml")[0])
    settings = parse("train", "--config", str(tmp_path / "settings.toml"), "--out", "run")
    assert (settings["data"], settings["model"], settings["pretrained"]) == ("photos", "resnet50", True)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_is_documented(name):
    said = set(re.findall(r"--[\w-]+", "".join(map(text, PAGES))))
    spellings = [{*option.opts, *option.secondary_opts} for option in COMMANDS[name].params]
    assert [names for names in spellings if min(names).startswith("--") and not names & said] == []


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCE.sub("", text(page))):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), flags=re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]
