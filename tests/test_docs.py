"""The examples in the manual run."""

import re
import runpy
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def examples_in(page):
    """One that needs a particular GPU, or is only a signature, is marked `py`."""
    return re.findall(r"(?s)```python\n(.*?)```", page.read_text("utf-8"))


@pytest.mark.parametrize("page", [*filter(examples_in, PAGES)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    blocks = examples_in(page)
    shutil.copy(ROOT / "docs" / "pictures" / "photo.jpg", tmp_path)
    script = tmp_path / "examples.py"
    script.write_text("\n".join(blocks), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    if "tw.tune(" in script.read_text("utf-8"):  # its winner would change other tests' schedules
        monkeypatch.setenv("TILEWISE_CACHE", str(tmp_path))
    runpy.run_path(str(script))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text("utf-8"))
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
        ]


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_the_files_named_exist(page):
    named = re.findall(r"`([a-z_]+/[a-z_/.]*)`", (ROOT / page).read_text("utf-8"))
    files = [*ROOT.glob("src/**/*"), *ROOT.glob("tests/*"), *ROOT.glob("tests/*/*")]
    files += [*ROOT.glob("docs/*"), *ROOT.glob("benchmarks/*")]
    paths = [each.as_posix() for each in files]
    assert named
    assert [name for name in named if not any(f"/{name}" in f"{each}/" for each in paths)] == []
