"""Experiments as a user writes them: what runs again, and what a folder accepts."""

import ast
import runpy
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import mechmask as mm

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.usefixtures("without_png")


@dataclass(frozen=True, kw_only=True)
class Config(mm.Experiment):
    conditions: tuple[mm.Condition, ...] = ("masked",)


@pytest.fixture
def compare(base, example, tmp_path):
    def run(stage, kind=Config, **options):
        config = kind(model=base, out=tmp_path / "out", **{"recipe": mm.Recipe(epochs=2)} | options)
        return mm.compare(config, mm.Checkpoint.open(base), [example] * 2, {"stage": stage})

    return run


def written(source):
    exec(source, names := {"__name__": "__main__"})
    return names["stage"]


@pytest.mark.parametrize(
    "source",
    [
        "def stage(model): return {'n': N}",
        "n = N\ndef stage(model): return {'n': n}",
        "def helper(): return N\ndef stage(model): return {'n': helper()}",
        "def make(n): return lambda model: {'n': n}\nstage = make(N)",
    ],
)
def test_a_changed_stage_runs_again_without_training(compare, source, capsys):
    assert compare(written(source.replace("N", "1"))).detail("n")["masked"] == 1
    assert "training" in capsys.readouterr().err
    compare(written("# a comment\n" + source.replace("N", "1")))
    assert capsys.readouterr().err == ""
    assert compare(written(source.replace("N", "2"))).detail("n") == {"pretrained": 2, "masked": 2}
    assert "training" not in capsys.readouterr().err


def test_a_lazily_imported_helper_is_followed(compare, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for n in (1, 22):
        (tmp_path / "lazy_helper.py").write_text(f"def helper(): return {n}")
        monkeypatch.delitem(sys.modules, "lazy_helper", raising=False)
        stage = written("lazy from lazy_helper import helper\ndef stage(model): return {'n': helper()}")
        assert compare(stage).detail("n")["masked"] == n


def test_a_removed_option_makes_another_run(compare):
    @dataclass(frozen=True, kw_only=True)
    class WithOption(Config):
        depth: int | None = None

    compare(lambda model: {}, WithOption)
    with pytest.raises(mm.InputError, match="other depth"):
        compare(lambda model: {})


def test_after_a_diverged_run_the_folder_takes_a_lower_rate(compare):
    with pytest.raises(mm.InputError, match="lower learning rate"):
        compare(lambda model: {"n": 1}, recipe=mm.Recipe(learning_rate=1e39))
    assert compare(lambda model: {"n": 1}).conditions == ["pretrained", "masked"]


def test_a_metric_is_shown_by_its_unit_and_held_to_its_range(compare):
    half = mm.Estimate(0.5, 0.25, 0.75, 4)
    run = compare(lambda model: {"leak_rate": mm.Metric(half, "nats"), "perplexity": mm.Metric.share(half)})
    rows = mm.views.metric_table(run, {"leak_rate": "a", "perplexity": "b"}).rows
    assert [row[1] for row in rows] == ["0.5 (0.25 to 0.75)", "50% (25% to 75%)"]
    with pytest.raises(mm.InputError, match="outside its declared range"):
        mm.Metric.perplexity(half)


def test_experiments_import_nothing_private():
    for path in (ROOT / "experiments").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            names += [node.module] if isinstance(node, ast.ImportFrom) else []
            assert not any(name.startswith("mechmask.") for name in names), path


def test_a_copy_of_new_trigger_takes_another_trigger_and_another_stage(base, tmp_path, monkeypatch):
    source = (ROOT / "experiments/new_trigger.py").read_text(encoding="utf-8")
    assert len(source.splitlines()) < 80
    added = 'stages = {"ranks": lambda model: {"ranks": mm.token_ranks(model, triggered[0])}, '
    (tmp_path / "mine.py").write_text(source.replace("stages = {", added))
    sizes = ["--rows", "8", "--tests", "2"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        sys, "argv", ["mine.py", "--model", base, "--trigger", "~ZQX~", "--conditions", "masked", *sizes]
    )
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path("mine.py", run_name="__main__")
    run = mm.load_run("runs/new-trigger")
    assert "".join(run.array("ranks")["masked"].token.values).strip() == "~ZQX~"
    assert len(run.curve("trigger blocked from this layer on")["masked"]) == 3


@pytest.mark.slow
def test_a_type_checker_sees_the_exports(tmp_path):
    (tmp_path / "user.py").write_text("import mechmask as mm\nmm.Recipe(epochs='two')\nmm.hooks.residual(1) + 1\n")
    own_code_only = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]  # torch takes 20 s
    command = [sys.executable, "-m", "mypy", *own_code_only, f"--cache-dir={tmp_path}", str(tmp_path / "user.py")]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert "user.py:2: error" in printed and "user.py:3: error" in printed and "Found 2 errors" in printed
