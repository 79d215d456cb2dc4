"""The notebooks' first cell, with stand-ins for pip and for what is installed. `.ci/check-notebooks` uses real ones."""

import json
import shutil
import subprocess
import sys
import tomllib
import types
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parent.parent


def install_cell(notebook):
    cells = json.loads(notebook.read_text())["cells"]
    return next("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


CELL = install_cell(ROOT / "notebooks" / "quick-start.ipynb")


class Session:
    """A notebook's kernel. It sees only the packages in `site`, and its pip only adds ours and `upgrades`."""

    def __init__(self, site):
        self.site = site
        self.variables = {}
        self.upgrades = {}
        self.pip_arguments = []

    def add(self, name, version):
        folder = self.site / f"{name.replace('-', '_')}.dist-info"
        folder.mkdir(exist_ok=True)
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (folder / "top_level.txt").write_text(name.replace("-", "_"))
        return folder

    def pip(self, command, **_):
        self.pip_arguments.append(command[command.index("install") + 1 :])
        for name, version in {"mcsd-jax": "1.0", **self.upgrades}.items():
            self.add(name, version)
        return subprocess.CompletedProcess(command, 0, "")

    def run(self, source=ROOT, pip=None):
        standard_library = [
            path
            for path in sys.path
            if path.startswith(sys.base_prefix) and "-packages" not in path
        ]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "path", [str(self.site), *standard_library])
            patch.setattr(subprocess, "run", pip or self.pip)
            exec(CELL.replace('SOURCE = ".."', f"SOURCE = {str(source)!r}"), self.variables)

    @property
    def jax(self):
        return Requirement(self.pip_arguments[0][1])


@pytest.fixture
def session(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Session(tmp_path)


def test_every_notebook_starts_with_the_same_cell():
    assert {install_cell(path) for path in ROOT.glob("notebooks/*.ipynb")} == {CELL}


def test_cell_supports_the_jax_that_the_package_does(session):
    session.run()
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (jax,) = [each for each in map(Requirement, dependencies) if each.name == "jax"]
    assert session.variables["SUPPORTED_JAX"] == jax.specifier


@pytest.mark.parametrize("version", ["0.10.2", "0.11.1", "0.11.3.dev20260901", "0.12.1"])
def test_supported_jax_is_kept_and_its_plugin_left_alone(session, version):
    session.add("jax", version)
    session.add("libtpu", "0.0.17")
    session.run()
    assert session.pip_arguments == [[str(ROOT), f"jax=={version}", "matplotlib"]]


@pytest.mark.parametrize("version", ["0.7.2", "99.0"])
@pytest.mark.parametrize(
    ("plugin", "extra"),
    [
        ("jax-cuda12-plugin", "cuda12"),
        ("jax_cuda13_plugin", "cuda13"),
        ("libtpu", "tpu"),
        ("numpy", "cpu"),
    ],
)
def test_other_jax_is_replaced_with_its_plugin(session, version, plugin, extra):
    session.add("jax", version)
    session.add(plugin, version)
    session.run()
    assert session.jax.extras == {extra}
    assert version not in session.jax.specifier
    assert "0.11.2" in session.jax.specifier


def test_jax_is_not_replaced_under_an_unknown_plugin(session):
    session.add("jax", "0.7.2")
    plugin = session.add("jax-rocm7-pjrt", "0.7.2")
    (plugin / "entry_points.txt").write_text("[jax_plugins]\nxla_rocm7 = jax_plugins.xla_rocm7\n")
    with pytest.raises(RuntimeError, match="with your device's plug-in"):
        session.run()
    assert session.pip_arguments == []


def test_cell_asks_for_a_restart_until_replaced_imports_are_gone(session, monkeypatch):
    for name in ["imported", "unchanged", "unused"]:
        session.add(name, "1.0")
    for name in ["imported", "unchanged"]:
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    session.upgrades = {"imported": "2.0", "unused": "2.0"}
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"Restart .* replaced imported\.$"):
            session.run()

    session.variables.clear()
    session.run()
    assert len(session.pip_arguments) == 1


@pytest.mark.parametrize("source", ["..", "", "missing.zip", "mcsd-jax", "mcsd_jax"])
def test_missing_source_says_what_to_do_and_is_never_taken_for_a_name(session, source):
    Path("mcsd_jax").mkdir()  # Python would import this empty folder.
    with pytest.raises(FileNotFoundError, match=r"Upload .* set SOURCE"):
        session.run(source)
    assert session.pip_arguments == []


def test_default_source_is_the_clone_that_holds_the_notebook(session, monkeypatch):
    monkeypatch.chdir(ROOT / "notebooks")
    session.run("..")
    assert session.pip_arguments[0][0] == str(ROOT)


def test_installed_package_needs_no_source(session):
    session.add("mcsd_jax", "1.0")
    session.run("..")
    assert session.pip_arguments == []


@pytest.mark.slow
def test_failure_shows_the_reason_that_pip_gave(session, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    Path("empty").mkdir()
    Path("empty", "notes.txt").touch()
    archive = shutil.make_archive("upload", "zip", "empty")
    with pytest.raises(RuntimeError, match="does not appear to be a Python project"):
        session.run(archive, pip=subprocess.run)
