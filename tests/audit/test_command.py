"""`audit` from the command line, and the same files from `train`."""

import re

import numpy as np
import pytest
import torch
from filelock import FileLock
from kit.audits import simulate
from kit.limits import full_disk
from kit.trainer import (
    command,
    error_of,
    files_of,
    rows_of,
    succeed,
    write_class_folders,
)
from safetensors.torch import save_file

import masking_fast as mf
from masking_fast.data.noise import named_noise
from masking_fast.io.classes import number_labels
from masking_fast.io.lists import read_list
from masking_fast.io.tables import table_bytes

NAMES = ["<script>alert(1)</script>", "=1+1", 'a "b" & <i>c', "007", "NA", "e"]
NOISE = named_noise("tridiagonal", NAMES)
_, OUTPUTS, GIVEN, TRUE = simulate(NOISE, 3000)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("logits.npy", OUTPUTS.log())
    np.save("labels.npy", GIVEN)
    (tmp_path / "classes.txt").write_text("\n".join(NAMES))
    return tmp_path


def audit(*options, logits="logits.npy", labels="labels.npy", out="out"):
    return command("audit", "--logits", logits, "--labels", labels, "--out", out, *options)


def test_the_files_hold_the_findings_and_the_advice_is_a_mask_to_hand_back(files):
    assert audit("--classes", "classes.txt").exit_code == 0
    rows, findings = rows_of(files / "out" / "suspects.csv"), mf.audit_labels(OUTPUTS.log(), GIVEN)
    assert list(rows[0]) == ["sample", "given", "suggested", "score"]
    assert [int(row["sample"]) for row in rows] == findings.suspects.tolist()
    assert {row["given"] for row in rows} == {*NAMES, "'=1+1"} - {"=1+1"}
    assert mf.Mask.from_file("out/advice.csv") == NOISE.support

    before = files_of(files / "out")
    assert "already holds" in error_of(audit())
    assert files_of(files / "out") == before
    assert audit("--classes", "classes.txt", "--mask", "out/advice.csv", out="again").exit_code == 0
    assert {row["advice"] for row in rows_of(files / "again" / "advice.csv")} == {"keep", ""}


def test_a_mask_past_the_limit_is_refused_in_one_line(files, monkeypatch):
    monkeypatch.setattr("masking_fast.mask.MAX_CELLS", 35)
    (files / "mask.csv").write_text("class,group\n" + "".join(f"{number},all\n" for number in range(6)))
    assert "mask.csv: this mask would have 36 cells" in error_of(audit("--mask", "mask.csv"))


def test_safetensors_in_bfloat16(files):
    save_file({"logits": OUTPUTS.log().bfloat16(), "labels": GIVEN.int()}, "both.safetensors")
    assert audit("--mask", "tridiagonal", logits="both.safetensors", labels="both.safetensors").exit_code == 0
    top = [int(row["sample"]) for row in rows_of(files / "out" / "suspects.csv")[:500]]
    assert (GIVEN != TRUE)[top].double().mean() > 0.97


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("logits.npy", np.array([{}], dtype=object), ["logits.npy", "plain array"]),
        ("logits.npy", np.full((3000, 6), np.nan), ["not finite", "row 0"]),
        ("labels.npy", GIVEN[1:], ["labels.npy", "3,000", "2,999"]),
        ("labels.npy", GIVEN + 1, ["labels.npy", "6"]),
    ],
)
def test_bad_files_are_named_and_nothing_is_written(files, name, content, words):
    np.save(name, content)
    line = error_of(audit())
    assert all(word in line for word in words), line
    assert not files_of(files / "out")


def test_a_full_disk_leaves_nothing_in_the_way_of_a_repeat(files):
    with full_disk(20_000):
        assert "cannot write out/suspects.csv" in error_of(audit())
    assert [path.name for path in (files / "out").iterdir() if path.name != ".lock"] == []
    assert audit().exit_code == 0


def test_a_folder_takes_one_audit_at_a_time(files):
    (files / "out").mkdir()
    with FileLock(files / "out" / ".lock"):
        assert "another run is using" in error_of(audit())


@pytest.mark.parametrize(
    ("text", "classes"),
    [
        ("2\n0\n1\n", "0,1,2"),
        ("# label\n2.000000000000000000e+00\n0.000000000000000000e+00\n1.000000000000000000e+00\n", "0,1,2"),
        ('Checked in May\n\n"Label",\n"2.0",\n"0.0",\n"1.0",\n', "0,1,2"),
        (",label\n0,2\n1,0\n2,1\n", "0,1,2"),
        (",0\n0,2\n1,0\n2,1\n", "0,1,2"),
        ('"x"\n"1" 2\n"2" 0\n"3" 1\n', "0,1,2"),
        ("labels\n2\n0\n1\n", "0,1,2"),
        ('"","x"\n"1",2\n"2",0\n"3",1\n', "0,1,2"),
        ('text,label\n"So, so",2\n"two\nlines",0\nfine,1\n', "0,1,2"),
        ("label;note\n2;fine, really\n0\n1;\n", "0,1,2"),
        ("0,2\n1,0\n2,1\n", "0,1,2"),
        ("img,label\na.jpg,2\nb.jpg,0\nc.jpg,1\n", "0,1,2"),
        ("sea lion\ncat\nBig Dog\n", "cat,big dog,sea lion"),
        ("grade 0\ngrade 2\ngrade 1\n", "grade 2,grade 1,grade 0"),
        ("target\nnoise\nclass\n", "noise,class,target"),
        ("d1,target\nd2,noise\nd3,class\n", "noise,class,target"),
        ("label\ntarget\nnoise\nlabel 2\n", "noise,label 2,target"),
        ("id,target\nd1,target\nd2,noise\nd3,class\n", "noise,class,target"),
    ],
)
def test_labels_as_people_save_them(tmp_path, text, classes):
    (file := tmp_path / "labels.csv").write_text(text)
    assert number_labels(read_list(file, classes=classes.split(",")), classes.split(",")).tolist() == [
        2,
        0,
        1,
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("label\n1\nn/a\n", ["line 3", "'n/a'"]),
        ("label,note\n1,\n,unsure\n", ["line 3", "no label"]),
        ("label,label\n1,2\n", ["line 1", "two columns"]),
        ("note,label\nfine, 2,1\n", ["line 2", "more cells"]),
    ],
)
def test_a_bad_line_of_labels_is_named(files, text, words):
    (files / "labels.csv").write_text(text)
    line = error_of(audit(labels="labels.csv"))
    assert all(word in line for word in words), line


def test_labels_from_savetxt_need_no_class_file(files):
    np.savetxt("labels.txt", GIVEN)
    assert audit(labels="labels.txt", out="text").exit_code == audit().exit_code == 0
    text, array = (rows_of(files / out / "suspects.csv") for out in ("text", "out"))
    assert text == array


def test_suspects_as_labels_are_matched_by_sample(files):
    assert audit().exit_code == audit(labels="out/suspects.csv", out="again").exit_code == 0
    assert rows_of(files / "again" / "suspects.csv") == rows_of(files / "out" / "suspects.csv")
    (files / "named.csv").write_text("sample,given,suggested,score\nb.jpg,1,0,0.9\na.jpg,0,1,0.1\n")
    assert "sorted by score" in error_of(audit(labels="named.csv", out="named"))


def test_numbers_that_may_be_names_or_columns_are_refused(files):
    (files / "classes.txt").write_text("\n".join("012453"))
    assert "may be columns of the logits, or the names" in error_of(audit("--classes", "classes.txt"))


def test_a_header_that_may_be_a_label_needs_its_option(files):
    (files / "labels.csv").write_text("\n".join(map(str, [0, *GIVEN.tolist()])))
    assert "pass --label-column 0" in error_of(audit(labels="labels.csv"))
    assert audit("--label-column", "0", labels="labels.csv").exit_code == 0


def test_padded_sequences(files):
    np.save("logits.npy", OUTPUTS.log().view(300, 10, 6))
    np.save("labels.npy", GIVEN.view(300, 10).index_fill(1, torch.tensor(0), -100))
    assert "2,700 labels: " in audit().stdout


def test_names_need_their_order(files):
    NOISE.support.to_file("mask.csv")
    assert "--classes" in error_of(audit("--mask", "mask.csv"))


def test_filling_in_to_check_measures_the_share_and_the_next_list_keeps_the_answers(files):
    assert "Many more may be wrong" in audit("--classes", "classes.txt").stdout
    asked = [int(row["sample"]) for row in rows_of(files / "out" / "to_check.csv")]
    assert asked == mf.audit_labels(OUTPUTS.log(), GIVEN).to_check(200).tolist()
    assert "no checked label" in error_of(audit("--checked", "out/to_check.csv", out="blank"))

    (files / "done.csv").write_bytes(table_bytes("sample,true", ((row, NAMES[TRUE[row]]) for row in asked)))
    said = audit("--classes", "classes.txt", "--checked", "done.csv", out="second").stdout
    checked = [int(TRUE[row]) if row in asked else None for row in range(len(TRUE))]
    share = str(mf.audit_labels(OUTPUTS.log(), GIVEN, checked=checked).wrong_share)
    assert "200 checked rows" in share
    assert share in said
    assert share in (files / "second" / "report.html").read_text(encoding="utf-8")
    assert share in audit("--classes", "classes.txt", "--checked", "second/to_check.csv", out="third").stdout
    assert len({row["sample"] for row in rows_of(files / "second" / "to_check.csv")}) == 400


def test_the_heatmap_shows_the_rates_of_the_tables_also_off_the_mask(files):
    mf.Mask.identity(6).to_file("mask.csv")
    assert audit("--mask", "mask.csv").exit_code == 0
    page = (files / "out" / "report.html").read_text(encoding="utf-8")
    heatmap = re.findall(r'<td style="[^"]*">(\d*)', page)
    flips = re.findall(r'<tr><td>(\d)<td>(\d)<td class="n">([\d.]+)%', page)
    assert len(flips) >= 10
    assert all(abs(int(heatmap[6 * int(a) + int(b)]) - float(rate)) <= 0.55 for a, b, rate in flips)


def test_the_report_of_many_classes_stays_small_and_fetches_nothing(files):
    classes = 10_000
    np.save("logits.npy", torch.randn(300, classes, generator=torch.Generator().manual_seed(0)))
    np.save("labels.npy", np.arange(300))
    assert audit("--mask", "block").exit_code == 0
    page = (files / "out" / "report.html").read_text(encoding="utf-8")
    assert 100 < page.count("<rect") <= 300
    assert len(page) < 250_000  # The names of the classes to pick from are a third of it.
    assert not re.search(r"https?:", page)


def test_train_learns_a_mask_saves_it_and_takes_it_back(tmp_path):
    data, run = write_class_folders(tmp_path / "data", classes=4, train=400), tmp_path / "run"
    labels = [(f"train/c{row % 4}/{row}.png", f"c{1 if row % 12 == 0 else row % 4}") for row in range(400)]
    (tmp_path / "labels.csv").write_bytes(table_bytes("path,label", labels))
    options = data, "--labels", tmp_path / "labels.csv", "--model", "tiny-cnn", "--epochs", 2
    assert "finished already" not in succeed("train", *options, "--out", run)
    assert mf.Mask.from_file(run / "mask.csv") == mf.Mask.from_pairs([(0, 1)], ["c0", "c1", "c2", "c3"])
    wrong = {path for path, label in labels if label not in path}
    assert {row["sample"] for row in rows_of(run / "suspects.csv")[: len(wrong)]} == wrong
    assert (run / "report.html").read_text(encoding="utf-8").count("data:image/jpeg") == 200 + 48
    assert "finished already" in succeed("train", *options, "--out", run)

    succeed("train", *options, "--out", tmp_path / "again", "--mask", run / "mask.csv")
    assert {row["advice"] for row in rows_of(tmp_path / "again" / "advice.csv")} == {"keep", ""}


@pytest.mark.parametrize("proposed", [False, True])
def test_a_model_that_memorises_still_gives_the_mask_and_the_suspects(tmp_path, monkeypatch, proposed):
    if proposed:
        monkeypatch.setattr("masking_fast.train.methods.masking.Masking.learns_mask_up_to", 0)
    rng, true = np.random.default_rng(0), np.arange(600) % 3
    features = 0.3 * rng.normal(size=(3, 700))[true] + rng.normal(size=(600, 700))
    given = np.where(rng.random(600) < 0.3, (true + 1) % 3, true)
    for name, array in {
        "train": features,
        "train_labels": given,
        "test": features + 0.01,
        "test_labels": true,
    }.items():
        np.save(tmp_path / name, array)
    run, arguments = tmp_path / "run", ("train", tmp_path, "--out", tmp_path / "run", "--epochs", 5)
    succeed(*arguments)
    assert mf.Mask.from_file(run / "mask.csv") == mf.Mask.from_pairs([(0, 1), (1, 2), (2, 0)], 3)
    assert "drop" not in {row["advice"] for row in rows_of(run / "advice.csv")}
    # The run's own head fits every label. Its suspects come from heads that have not seen them.
    top = [int(row["sample"].rpartition("/")[2]) for row in rows_of(run / "suspects.csv")[:100]]
    assert (given != true)[top].mean() > 0.9
    assert "has trained on these labels" not in (run / "report.html").read_text(encoding="utf-8")
    if not proposed:
        return

    assert rows_of(run / "suspects.csv") == rows_of(run / "proposal" / "suspects.csv")
    (run / "metrics.json").unlink()
    (run / "mask.csv").write_text("true,given\n0,2\n")
    assert "has been edited" in " ".join(succeed(*arguments).split())
    assert (run / "mask.csv").read_text() == "true,given\n0,2\n"


@pytest.mark.parametrize("memorised", [False, True])
def test_a_network_is_audited_out_of_sample_once_it_has_memorised(tmp_path, memorised):
    data = write_class_folders(tmp_path / "data", train=21, test=9, blur=1e4 if memorised else 10)
    options = "--model", "tiny-cnn", "--method", "noisy", "--no-flip", "--batch-size", 21, "--epochs", 25
    output = " ".join(succeed("train", data, "--out", tmp_path / "run", *options).split())
    assert ("out of sample" in output) == memorised
    for text in (output, (tmp_path / "run" / "report.html").read_text(encoding="utf-8")):
        assert ("has trained on these labels" in text) != memorised


def test_a_folder_of_another_run_is_refused_before_a_mask_is_learned(tmp_path):
    arguments = "train", write_class_folders(tmp_path / "data"), "--out", tmp_path / "run", "--epochs", 1
    succeed(*arguments, "--mask", "full")
    assert "has --mask full, where this command has no --mask." in error_of(command(*arguments))
    assert not (tmp_path / "run" / "proposal").exists()


@pytest.mark.parametrize("header", ["", "label\n", "id,label\n"])
def test_labels_as_text_and_images_that_are_missing(files, header):
    lines = (f"doc{row},{label}" if "," in header else str(label) for row, label in enumerate(GIVEN.tolist()))
    (files / "labels.txt").write_text(header + "\n".join(lines))
    result = audit("--data", ".", labels="labels.txt")
    assert result.exit_code == 0
    assert "the report has no pictures" in result.stdout
    first = rows_of(files / "out" / "suspects.csv")[0]["sample"].removeprefix("doc")
    assert int(first) == mf.audit_labels(OUTPUTS.log(), GIVEN).suspects[0]
