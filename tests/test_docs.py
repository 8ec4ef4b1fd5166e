"""The examples in the docs run as they stand, and the docs name what exists."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
import typer
from kit.trainer import command, error_of, metrics_of, rows_of, succeed, write_images
from kit.training import samples_seen
from PIL import Image

import masking_fast as mf
from masking_fast.cli import app
from masking_fast.linear import heads
from masking_fast.train import methods, recipe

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


def follow(page):
    """Runs each example of the page in turn, in the present folder, and gives the names that they leave."""
    names = {}
    for language, code in FENCE.findall(text(page)):
        if language == "python":
            exec(code, names)
        elif language == "csv":
            Path("flips.csv").write_text(code)
        else:
            for program, *arguments in map(shlex.split, code.splitlines()):
                {"masking-fast": succeed, "cp": shutil.copy}[program](*arguments)
    return names


def flips_of(file, classes):
    cells = mf.Mask.from_file(file, classes).indices().T.tolist()
    names = range(classes) if isinstance(classes, int) else classes
    return {(names[true], names[given]) for true, given in cells if true != given}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


CHECKED = {
    "README.md": 1,
    "checked-labels.md": 3,
    "development.md": 1,
    "images.md": 1,
    "many-classes.md": 2,
    "own-loop.md": 6,
    "texts.md": 4,
}


def test_every_example_has_a_test():
    assert {page: count for page in PAGES if (count := len(examples(page)))} == CHECKED


# A folder of images


def write_photos():
    """Each file is named after its true class. In training, a third of the cats and trucks are misfiled."""
    for split, count in (("train", 576), ("test", 16)):
        paths, labels = [], [row % len(CLASSES) for row in range(count)]
        for row, label in enumerate(labels):
            true = CLASSES[label]
            given = FLIPS.get(true, true) if split == "train" and row % 3 == 0 else true
            paths.append(f"{split}/{given}/{true}-{row}.png")
        write_images(Path("photos"), paths, labels, side=4, blur=2)
    Image.open(next(Path("photos/test/cat").iterdir())).resize((64, 48), Image.NEAREST).save("cat.jpg")


def assert_lists_the_misfiled_images_first(folder):
    paths = [Path(row["sample"]) for row in rows_of(Path(folder, "suspects.csv"))[:20]]
    assert [path.name.startswith(f"{path.parent.name}-") for path in paths] == [False] * 20
    assert "data:image/jpeg" in Path(folder, "report.html").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    with pytest.MonkeyPatch.context() as patch, torch.random.fork_rng(devices=[]):
        patch.chdir(folder)
        torch.manual_seed(0)
        patch.setattr(recipe, "EPOCHS", 3)  # These images are learned at once.
        write_photos()
        return folder, follow("images.md")


@pytest.fixture
def images(followed, monkeypatch):
    """Goes to the folder in which the guide was followed."""
    monkeypatch.chdir(followed[0])
    return followed[1]


def test_the_first_run_learns_the_planted_flips(images):
    assert flips_of("runs/first/mask.csv", CLASSES) == set(FLIPS.items())


@pytest.mark.parametrize("folder", ["runs/first", "runs/reviewed", "runs/corrected"])
def test_each_run_lists_the_misfiled_images_first(images, folder):
    assert_lists_the_misfiled_images_first(folder)


def test_the_predictions_are_those_of_the_run(images):
    right = [row["predicted"] == Path(row["sample"]).parent.name for row in rows_of(Path("predictions.csv"))]
    assert (len(right), np.mean(right)) == (16, metrics_of(Path("runs/corrected"))["test_accuracy"])


def test_the_saved_classifier_names_a_cat(images):
    assert images["card"].classes[images["logits"].argmax()] == "cat"


def test_a_run_is_not_written_where_its_labels_would_be_read_as_the_data(images):
    assert "the data's own folder" in error_of(command("train", "photos/train", "--out", "photos/train"))
    assert sorted(path.name for path in Path("photos/train").iterdir()) == CLASSES


def test_the_new_method_trains(images, tmp_path, monkeypatch):
    (tmp_path / "smoothed.py").write_text(examples("development.md")[0])
    monkeypatch.setattr(methods, "__path__", [*methods.__path__, str(tmp_path)])
    options = "--method", "smoothed", "--epochs", 1, "--train-limit", 32
    succeed("train", "photos", "--out", tmp_path / "run", *options)
    del sys.modules[f"{methods.__name__}.smoothed"]
    assert metrics_of(tmp_path / "run")["method"] == "smoothed"


# The other guides


def test_the_guide_to_checked_labels_finds_measures_and_counts_the_wrong_ones(images, capsys):
    shutil.copy("runs/first/labels.csv", "labels.csv")
    Path("classes.txt").write_text("\n".join(CLASSES))
    true = [CLASSES.index(Path(row["path"]).name.partition("-")[0]) for row in rows_of(Path("labels.csv"))]
    np.save("logits.npy", 5 * np.eye(len(CLASSES), dtype=np.float32)[true])
    names = follow("checked-labels.md")

    assert_lists_the_misfiled_images_first("audit")
    wrong = names["labels"] != names["true"]
    assert wrong[names["worst"]].all()
    assert flips_of("proposed.csv", 10) == {(true, (true + 1) % 10) for true in range(10)}
    [share] = re.findall(r"(\d+)% of the labels are wrong \(95% interval", capsys.readouterr().out)
    assert int(share) / 100 == pytest.approx(wrong.float().mean().item(), abs=0.05)
    assert names["criterion"].checked[:100].sum() == 200


def test_the_guide_to_texts_finds_and_measures_the_wrong_labels(capsys, monkeypatch):
    """Each text is three words of a sample line. A fifth of those on billing are labelled as the next."""
    header, *lines = examples("texts.md", "csv")[0].splitlines()
    sentences, classes = zip(*(line.split(",") for line in lines), strict=True)
    rng, true = np.random.default_rng(0), np.arange(300) % 3
    wrong = np.arange(300) % 15 == 0
    texts = (" ".join(rng.choice(sentences[y].split(), 3, replace=False)) for y in true)
    rows = (f"{words},{classes[j]}" for words, j in zip(texts, true + wrong, strict=True))
    Path("tickets.csv").write_text("\n".join([header, *rows]))

    monkeypatch.setattr(heads, "FEWEST_STEPS", 50)
    *before, after = examples("texts.md")
    names = run("\n".join(before))
    assert capsys.readouterr().out == "['delivery']\n"
    suspects = pd.read_csv("suspects.csv", index_col=0)[: wrong.sum()]
    assert (wrong[suspects.index].all(), set(suspects["suggested"])) == (True, {"billing"})

    asked = pd.read_csv("to_check.csv", index_col=0)
    asked.assign(true=np.array(classes)[true[asked.index]]).to_csv("to_check.csv")
    share = run(after, **names)["model"][-1].findings_.wrong_share
    assert 0 < share.sampled <= share.checked == 200
    assert str(share).endswith("out of 200") == (share.sampled < 200)
    assert share.low <= wrong.mean() <= share.high


def test_the_readme_example_is_a_loss():
    logits = torch.zeros(4, 10, requires_grad=True)
    criterion = run(examples("README.md")[0])["criterion"]
    criterion(logits, torch.arange(4)).backward()
    assert logits.grad.argmin(1).tolist() == [0, 1, 2, 3]
    assert samples_seen(criterion) == 4


def test_the_own_loop_learns_the_planted_flip_and_the_true_classes():
    plain, masked, plus = examples("own-loop.md")[:3]
    names = run(plain)
    assert samples_seen(names["criterion"]) == pytest.approx(3000)
    assert flips_of("learned.csv", names["classes"]) == {("cat", "dog")}
    assert run(masked, **names)["criterion"].mask == mf.Mask.from_file("learned.csv", names["classes"])
    assert run(plus, **names)["criterion"].totals.all()  # The teacher has had its say.
    assert (names["model"](names["inputs"]).argmax(1) == names["true"]).float().mean() > 0.95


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


def test_the_examples_of_frameworks_are_lines_of_the_programs_that_are_tested():
    def lines(code):
        return [line for raw in code.splitlines() if (line := raw.partition("#")[0].strip(" ."))]

    programs = re.findall(r"^From \[(examples/\w+\.py)\]", text("own-loop.md"), flags=re.MULTILINE)
    for program, example in zip(programs, examples("own-loop.md")[3:], strict=True):
        rest = iter(lines((ROOT / program).read_text(encoding="utf-8")))
        assert [line for line in lines(example) if line not in rest] == []


# The reference, commands, options and links


def test_the_generated_pages_are_current_and_have_every_public_name():
    pages = runpy.run_path(str(ROOT / "docs/make_reference.py"))["pages"]()
    stale = [name for name, page in pages.items() if page != PAGES[name].read_text(encoding="utf-8")]
    assert stale == [], "run python docs/make_reference.py"
    assert [name for name in [*mf.__all__, *mf._OPTIONAL] if f"### {name}\n" not in pages["api.md"]] == []


def parse(name, *arguments):
    return COMMANDS[name].make_context(name, list(arguments)).params


def test_every_command_that_is_shown_parses():
    pattern = r"^ *(?:masking-fast|(?:torchrun .*)?-m masking_fast) ([^[\n]*)"
    lines = [line for page in PAGES for line in re.findall(pattern, text(page), flags=re.MULTILINE)]
    assert len(lines) >= 9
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
