"""The docs' code and the notebook run as written, but on a tiny model."""

import ast
import re
from pathlib import Path

import nbclient
import nbformat
import pytest

import mechmask as mm
from experiments.reports import mechanism, scales

ROOT = Path(__file__).parents[1]
SHARED = ["errors", "stats", "terminal", "storage", "cpu"]
FLOW = ["data", "training", "lens", "hooks", "analysis", "behavior", "audit", "runs", "views", "commands"]


@pytest.mark.slow
@pytest.mark.parametrize("page", ["new-trigger.md", "analyses.md", "diff.md"])
def test_a_pages_code_runs(page, base, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.S))
    exec(code.replace("openai-community/gpt2", base), {})
    assert capsys.readouterr().out and list(tmp_path.rglob("*.html"))


@pytest.mark.slow
def test_the_experiments_pages_code_runs(base, tmp_path):
    code = "\n".join(
        re.findall(r"```python\n(.*?)```", (ROOT / "docs/experiments.md").read_text(encoding="utf-8"), re.S)
    )
    exec(code, page := {"__name__": "builtins"})
    assert page["run"](page["Config"](model=base, out=tmp_path / "one")).metric("leak")
    assert list(page["run_seeds"](page["Config"](model=base, out=tmp_path / "two")).detail("gain")) == [
        "masked-0",
        "masked-1",
    ]


@pytest.mark.slow
@pytest.mark.long
def test_the_notebook_runs(base, tmp_path):
    notebook = nbformat.read(ROOT / "notebooks/new-trigger.ipynb", as_version=4)
    for cell in notebook.cells:
        cell.source = cell.source.replace("openai-community/gpt2", base)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [
        output.data
        for cell in notebook.cells
        for output in cell.get("outputs", [])
        if output.output_type == "execute_result"
    ]
    assert len(shown) == 3 and all(
        data["text/html"].startswith("<iframe") and len(data["text/plain"]) < 500 for data in shown
    )


@pytest.mark.parametrize("name", ["backdoor", "memorization"])
def test_the_published_runs_in_format_1_still_open(name):
    run = mm.load_run(ROOT / "figures" / name)
    for array in run.results["arrays"]["masked"]:
        assert list(run.array(array)) == run.conditions == ["pretrained", "plain", "masked"]


def test_the_published_tables_are_those_of_the_published_runs():
    folders = [ROOT / "figures/backdoor", ROOT / "figures/memorization"]
    folders += [path.parent for path in ROOT.glob("figures/scales/*/results.json")]
    page = scales.report([mm.load_run(folder) for folder in folders])
    assert scales.markdown(page) == (ROOT / "figures/scales/tables.md").read_text(encoding="utf-8")


def test_the_published_mechanism_tables_are_those_of_its_runs():
    sizes = ("small-0", "small-1", "small-2", "medium-0")
    runs = [mm.load_run(ROOT / f"figures/mechanism/{task}-{size}") for task in ("names", "backdoor") for size in sizes]
    tables = scales.markdown(mechanism.side_by_side(runs), "mechanism_runs", "mechanism")
    assert tables == (ROOT / "figures/mechanism/tables.md").read_text(encoding="utf-8")


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("figures/*/*.md")]:
        for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / link).exists(), f"{page.name}: {link}"


def test_the_reference_names_every_export():
    reference = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert [name for name in mm.__all__ if not re.search(rf"`{name}[(`]", reference)] == []


def imported(path):
    """The modules that a file imports anywhere, and the names that it takes from them."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (".".join(filter(None, [getattr(node, "module", None), alias.name])) for alias in node.names)


def test_imports_follow_the_flow_of_the_architecture_page():
    place = {name: n for n, names in enumerate([SHARED, *([layer] for layer in FLOW)]) for name in names}
    assert set(place) <= {path.stem for path in (ROOT / "mechmask").iterdir()}
    for path in (ROOT / "mechmask").rglob("*.py"):
        own = place.get(Path(path.relative_to(ROOT).parts[1]).stem, len(place))
        for name in imported(path):
            package, layer, *_ = [*name.split("."), None]
            assert package not in ("experiments", "benchmarks"), f"{path} imports {name}"
            if package == "mechmask" and (path.name, layer) != ("result.py", None):  # the notebook's call back
                assert place.get(layer, place["commands"]) <= own, f"{path} imports {name}"
