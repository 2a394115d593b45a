"""The docs' examples and links, and the example programs."""

import re
import subprocess
import sys

import pytest
from support.hub import GPT2, model_folder
from support.paths import ROOT
from support.programs import run

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_CODE = [page for page in PAGES if "```python" in page.read_text()]
GPU_MARKS = {"cuda.md": pytest.mark.cuda, "metal.md": pytest.mark.metal}


@pytest.mark.parametrize(
    "page",
    [pytest.param(x, marks=GPU_MARKS.get(x.name, ())) for x in WITH_CODE],
    ids=lambda page: page.name,
)
def test_the_code_on_a_page_runs_from_top_to_bottom(page):
    text, names = page.read_text(), {}
    if GPT2 in text:
        model_folder(GPT2)
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(compile(block, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = (page.parent / path) if path else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]
        assert not anchor or anchor in anchors


def test_the_reference_is_that_of_the_docstrings():
    run(sys.executable, ROOT / "scripts" / "write_reference.py", "--check")


def test_each_message_that_troubleshooting_quotes_is_in_the_source():
    files = [*ROOT.glob("python/kvx/**/*.py"), *ROOT.glob("src/**/*.cpp"), *ROOT.glob("src/**/*.h")]
    source = "".join(path.read_text() for path in files)
    page = (ROOT / "docs" / "troubleshooting.md").read_text()
    quoted = re.findall(r"^\| `(.+?)` \|", page, re.MULTILINE)
    assert len(quoted) > 25 and [piece for piece in quoted if piece not in source] == []


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in PAGES if page.parent.name == "docs"}


def test_every_benchmark_of_the_performance_page_has_its_figures():
    page = (ROOT / "docs" / "performance.md").read_text()
    blocks = re.findall(r"<!-- run: ([^\n]*) -->\n(.*?)<!-- end -->", page, re.DOTALL)
    assert len(blocks) == page.count("<!-- run:") > 20
    for command, output in blocks:
        assert f"\n    {command}\n" in output and "| --- |" in output, command


def run_example(name):
    command = [sys.executable, ROOT / "examples" / name]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_tree_speculation_equals_greedy_decoding_in_fewer_steps():
    found = re.match(
        r"60 tokens in (\d+) steps, equal.*\[(.*)\]", run_example("tree_speculation.py")
    )
    assert int(found[1]) < 45 and len(set(found[2].split(", "))) > 5


def test_continuous_batching():
    assert "9 requests, with the same answers" in run_example("continuous_batching.py")
