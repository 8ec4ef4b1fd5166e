"""The report's review panel, in a real browser."""

import shutil

import numpy as np
import pytest
from kit.audits import simulate
from kit.trainer import rows_of, succeed, write_images

import masking_fast as mf
from masking_fast.data.noise import named_noise
from masking_fast.io.answers import read_checked
from masking_fast.io.tables import table_bytes

playwright = pytest.importorskip("playwright.sync_api")
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
MARKUP = ["</script><i>x</i>", "=1+1", 'a "b", & <i>c', "007", "NA", "é"]


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"))


class Review:
    """An audit of 300 samples that have texts, and its report in a new profile."""

    def __init__(self, browser, folder, classes, pictures=False):
        self.folder, self.classes, self.names = folder, classes, [f"<b>{row}.png" for row in range(300)]
        _, outputs, self.given, true = simulate(named_noise("tridiagonal", classes), 300)
        self.rows = mf.audit_labels(outputs, self.given).to_check().tolist()
        np.save(folder / "outputs.npy", outputs)
        (folder / "classes.txt").write_text("\n".join(classes), encoding="utf-8")
        table = ((self.names[r], classes[c], f"<i>text</i>\nof {r}") for r, c in enumerate(self.given))
        (folder / "labels.csv").write_bytes(table_bytes("path,label,text", table))
        if pictures:
            write_images(folder, self.names, true.tolist())
        self.page, self.problems = browser.new_context(offline=True).new_page(), []
        self.page.on("pageerror", self.problems.append)
        self.page.on("console", self.problems.append)
        self.open("out")

    def open(self, out, *options):
        files = {
            "logits": "outputs.npy",
            "labels": "labels.csv",
            "classes": "classes.txt",
            "data": ".",
            "out": out,
        }
        succeed(
            "audit", *(x for key, name in files.items() for x in (f"--{key}", self.folder / name)), *options
        )
        self.page.goto((self.folder / out / "report.html").as_uri())

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def saved(self):
        with self.page.expect_download() as download:
            self.page.click("#save")
        download.value.save_as(self.folder / "checked.csv")
        checked = read_checked(self.folder / "checked.csv", self.names, self.classes).tolist()
        assert not self.problems
        return {row: true for row, true in enumerate(checked) if true >= 0}


def test_keys_and_clicks_survive_a_reload_and_the_saved_file_is_read_back(browser, tmp_path):
    review = Review(browser, tmp_path, MARKUP, pictures=True)
    page, rows = review.page, review.rows
    assert [row["sample"] for row in rows_of(tmp_path / "out" / "to_check.csv")] == [
        review.names[r] for r in rows
    ]
    assert page.locator("#cards blockquote:visible").inner_text() == f"<i>text</i>\nof {rows[0]}"
    assert page.locator("#cards img:visible").evaluate("image => image.naturalWidth") > 0
    assert page.locator("#choices button").all_inner_texts() == MARKUP
    assert page.locator("i").count() == 0

    review.press(*"12345")
    page.locator("#choices button").nth(5).click()
    review.press("Enter", "1", "ArrowLeft", "Backspace")
    page.reload()
    assert "Row 8 of 200. 7 checked" in page.inner_text("#progress")
    expected = dict(zip(rows, [*range(6), int(review.given[rows[6]])], strict=False))
    assert review.saved() == expected

    review.open("second", "--checked", tmp_path / "checked.csv")
    assert "Row 1 of 200. 0 checked" in page.inner_text("#progress")
    review.press("2")
    assert review.saved() == expected | {rows[7]: 1}


def test_one_of_many_classes_is_found_by_typing(browser, tmp_path):
    review = Review(browser, tmp_path, [f"kind {number}" for number in range(30)])
    review.press("/", *"D 2", "Enter", "/", *"27", "Enter", "1")
    assert review.saved() == dict(zip(review.rows, [2, 27, int(review.given[review.rows[2]])], strict=False))
