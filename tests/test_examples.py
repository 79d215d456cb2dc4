"""The manual and the notebooks, run with tiny models in place of those that they name."""

import json
import re
import shlex
from pathlib import Path

import pytest

import mcsd_jax as mcsd
from mcsd_jax.cli import _COMMANDS
from mcsd_jax.cli.config import Parser, parse_with_config
from tests import tiny
from tests.marks import thoroughly

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("mcsd ")]


@pytest.fixture
def folders(folders, drafter_folder):
    return *folders, drafter_folder


def with_tiny_models(text, folders):
    text = re.sub(
        r"(z-lab|AngelSlim)/[\w.-]+",
        str(folders[2]),
        re.sub(r"Qwen/[\w.-]+", str(folders[0]), text),
    )
    return re.sub(
        r"HuggingFaceTB/SmolLM2-([\w.]+)-Instruct",
        lambda name: str(folders[name[1] == "135M"]),
        text,
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_command_lines_are_valid(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for name, *flags in commands(page):
        _COMMANDS[name].add_arguments(parser := Parser())
        if "tuned.yaml" not in flags[:2]:  # a file that an earlier line writes
            parse_with_config(parser, flags)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / (file or page.name)
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
            ]


def test_reference_names_everything_that_is_public():
    reference = (ROOT / "docs" / "reference.md").read_text()
    assert [
        name
        for name in [*mcsd.__all__, *_COMMANDS]
        if not re.search(rf"`(mcsd )?{name}\b", reference)
    ] == []


@pytest.mark.examples
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_code_of_a_page_runs(page, folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "runs/quick-head" in page.read_text():  # A command of that page trains it.
        Path("configs").symlink_to(ROOT / "configs")
        mcsd.save_head(
            tiny.random_head(mcsd.load_model(folders[1]), judges_drawn=True), "runs/quick-head"
        )
    exec(
        compile(with_tiny_models("\n".join(blocks(page, "python")), folders), page.name, "exec"), {}
    )


@pytest.mark.examples
def test_generate_commands_of_the_manual_run(folders, mcsd_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("questions.csv").write_text("question\nWhy?\nHow?\n")
    Path("configs").mkdir()
    for config in (ROOT / "configs").glob("*.yaml"):
        Path("configs", config.name).write_text(with_tiny_models(config.read_text(), folders))
    shown = commands(ROOT / "docs" / "command-line.md")
    assert {mcsd_command(*command)[0] for command in shown if command[0] == "generate"} == {0}


@pytest.mark.examples
@pytest.mark.parametrize(
    "path",
    # The accelerator's notebook only runs a command that CI runs already.
    [
        path if path.stem != "accelerator" else thoroughly(path)[0]
        for path in sorted(ROOT.glob("notebooks/*.ipynb"))
    ],
    ids=lambda path: path.name,
)
def test_notebook_runs(path, folders, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    notebook = nbformat.reads(with_tiny_models(path.read_text(), folders), as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    assert ("image/png" in json.dumps(notebook)) == ("matplotlib inline" in path.read_text())
