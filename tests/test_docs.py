"""The manual's examples run, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import offline
from tests.support.stand_ins import STAND_INS
from tests.support.webgpu import software_gpu

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NEED_MORE_INSTALLED = {"ray", "tables", "webgpu"}
FENCED = re.compile(r"^```(\w*)[^\n]*\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def script_of(page):
    """The page's Python blocks, each on the lines that it has in the page."""
    text, script = page.read_text(), ""
    for block in FENCED.finditer(text):
        if block[1] in ("python", "py"):
            script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n")) + block[2]
    return script


def prose_of(page):
    return FENCED.sub("", page.read_text())


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def links_of(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose_of(page)))
    return [target for target in targets if "://" not in target]


def pages_with_examples():
    """The code on the page about the architecture is quoted from the package, and is no program."""
    for page in PAGES:
        if script_of(page) and page.stem != "architecture":
            mark = pytest.mark.system if page.stem in NEED_MORE_INSTALLED else pytest.mark.slow
            yield pytest.param(page, id=page.name, marks=mark)


@pytest.mark.parametrize("page", [*pages_with_examples()])
def test_the_examples_run(page, tmp_path):
    text, script = script_of(page), tmp_path / f"{page.stem}-examples.py"
    script.write_text(text)
    for name, write in STAND_INS.items():
        if f'"{name}"' in text:
            write(tmp_path / name)
    if 'target="webgpu"' in text:
        software_gpu()
    command = [sys.executable, script]
    command = offline(command) if "local_ray" in text else command
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", [*PAGES, *ROOT.glob("examples/*/README.md")], ids=lambda p: p.name)
def test_links_resolve(page):
    for link in links_of(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_readme_leads_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links_of(PAGES[0])}
    assert [page.name for page in PAGES[1:] if page not in linked] == []
