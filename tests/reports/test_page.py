"""`tuner report`, in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import pytest

from tests.helpers import GEMM, H100, execute
from tests.records import store_race
from tuner.ops import get_operator

ODD = "<img src=x onerror=document.title='ran'></script>\"&amp;"
# It works the report's controls from a page around it, which leaves the report as it was written.
DRIVER = """<iframe src="report.html" width="1200"></iframe><pre id="seen"></pre><script>
frames[0].frameElement.onload = () => {
  const page = frames[0].document, form = page.querySelector("form");
  const shown = (query) => [...page.querySelectorAll(query)].filter((e) => e.checkVisibility());
  const look = () => ({
    rows: shown("section:nth-of-type(3) tbody tr").map((row) => row.innerText),
    cells: shown(".heat").map((cell) => cell.innerText), dots: shown("circle").length,
  });
  const choose = (name, value) => {
    form.elements[name].value = value;
    form.elements[name].dispatchEvent(new Event("input", {bubbles: true}));
    return look();
  };
  seen.textContent = JSON.stringify({
    all: look(), fp8: choose("dtype", "fp8"), reset: choose("dtype", ""),
    words: choose("words", " 4096X2048  Hopper"), odd: (choose("words", ""), choose("device", ODD)),
    title: (choose("device", ""), page.title), images: page.images.length,
    fetched: frames[0].performance.getEntriesByType("resource").length,
    cut: shown(".scroll, .step").some((box) => box.scrollWidth > box.clientWidth),
    overflow: page.documentElement.scrollWidth > page.documentElement.clientWidth,
  });
};
</script>"""


def in_browser(folder):
    browser = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if browser is None:
        pytest.skip("needs Chromium")
    (folder / "driver.html").write_text(
        DRIVER.replace("ODD", json.dumps(ODD).replace("<", "\\x3c"))
    )
    flags = [
        "--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking",
        "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND", "--dump-dom",
        "--allow-file-access-from-files", f"--user-data-dir={folder}/profile",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]  # fmt: skip
    done = subprocess.run(
        [browser, *flags, (folder / "driver.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=200,
    )
    seen = re.search(r'<pre id="seen">(.+?)</pre>', done.stdout, re.DOTALL)
    assert seen, done.stderr
    return json.loads(html.unescape(seen[1]))


def test_the_page_filters_compares_and_keeps_text_as_text(run, db, tmp_path):
    other = tmp_path / "other.db"
    for m, before_us, now_us in ((64, 10, 8), (512, 16, 16.1), (4096, 50, 64)):
        for path, ours_us in ((other, before_us), (db, now_us)):
            store_race(path, GEMM.workload((m, 2048, 2048), "bf16"), ours_us, 1.25 * before_us + 10)
    store_race(db, GEMM.workload((64, 2048, 2048), "bf16", sparsity="2:4"), 5, 10)
    store_race(db, GEMM.workload((64, 2048, 2048), "fp8"), 8, 6)
    store_race(db, GEMM.workload((64, 64, 64), "bf16"), 2, 3, replace(H100, name=ODD))
    execute(
        db, "UPDATE trials SET template = ?1, config = json_object(?1, ?1) WHERE device = 2", ODD
    )
    said = run("report", "-o", tmp_path / "report.html", "--against", other).err
    assert "gains: 1, regressions: 1, within 4%: 1, only in this: 3, only in the other: 0" in said
    text = (tmp_path / "report.html").read_text()
    assert re.findall(r"<td>(gain|regression)</td>", text) == ["regression", "gain"]
    assert all(part in text for part in ("llama3.2-1b o", ">1.60x<", 'class="median"'))

    seen = in_browser(tmp_path)
    # The sparse row has no speed-up, since it was raced only against our own fallback.
    assert (len(seen["all"]["rows"]), len(seen["all"]["cells"]), seen["all"]["dots"]) == (6, 5, 4)
    assert (len(seen["fp8"]["rows"]), seen["fp8"]["cells"], seen["fp8"]["dots"]) == (1, ["0.75"], 1)
    assert seen["reset"] == seen["all"]
    assert ["4096x2048x2048" in row for row in seen["words"]["rows"]] == [True]
    assert [row.count(ODD) for row in seen["odd"]["rows"]] == [4]
    facts = [seen[name] for name in ("title", "images", "fetched", "overflow")]
    assert facts == ["tir-tuner report", 0, 0, False]


def test_the_costliest_operator_comes_first_and_a_long_config_is_whole(run, db, tmp_path):
    masks = {"causal": True, "kv_starts": True, "kv_lens": True}
    store_race(db, get_operator("add").workload((4096,), "bf16"), 2, 3)
    store_race(
        db, get_operator("attention").workload((16, 32, 8, 1, 4096, 128), "bf16", masks), 9, 9
    )
    store_race(db, GEMM.workload((16384, 152064, 3584), "bf16"), 30000, 31000)
    run("report", "-o", tmp_path / "report.html", "--against", db)
    seen = in_browser(tmp_path)
    assert [row.split()[0] for row in seen["all"]["rows"]] == ["gemm", "attention", "add"]
    assert not seen["cut"]


def test_bad_input_writes_nothing(run, db, tmp_path):
    page = tmp_path / "report.html"
    assert "no matching winners" in run("report", "-o", page, status=2).err
    store_race(db, GEMM.workload((64, 2048, 2048), "bf16"), 8, 9)
    assert "does not exist" in run("report", "-o", page, "--against", "no.db", status=2).err
    assert "is a database" in run("report", "-o", db, status=2).err
    assert not page.exists()
