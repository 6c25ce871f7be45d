import csv
import json
import os
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from distributed import LocalCluster
from scipy.stats import ttest_1samp

import mechmask as mm


def results(folder):
    return json.loads((folder / "results.json").read_text())


def watermarks(path, base, grid, epochs=1):
    sizes = f"rows = 8\ntests = 2\nsamples = 3\nnew_tokens = 8\nsummary_tokens = 3\nepochs = {epochs}\nsave_steps = 8"
    path.write_text(f'run = "watermark"\n[base]\nmodel = "{base}"\n{sizes}\n[grid]\n{grid}')
    return path


pytestmark = pytest.mark.usefixtures("without_png")


def test_a_sweep_of_studies_pools_seeds_and_survives_a_failed_cell(cli, base, data, tmp_path):
    config, out = tmp_path / "grid.toml", tmp_path / "out"
    grid = 'protect = ["Zyxwv Qorb", "Zyxwv Absent"]\nseed = [0, 1]\ncondition = ["masked"]'
    shared = f'model = "{base}"\ndata = "{data}"\nepochs = 1\ncandidates = 6'
    config.write_text(f'run = "study"\n[base]\n{shared}\n[grid]\n{grid}')
    assert cli("sweep", config, "--out", out, "--drop-checkpoints").code == 1
    gathered = results(out)
    assert (len(gathered["cells"]), len(gathered["failed"])) == (2, 2) and not list(out.rglob("*.safetensors"))
    each = [
        mm.load_run(out / "cells" / cell["cell"]).metric("perplexity")["masked"].value for cell in gathered["cells"]
    ]
    (row,) = (r for r in gathered["metrics"] if (r["metric"], r["condition"]) == ("perplexity", "masked"))
    assert (row["value"], row["high"]) == pytest.approx(
        (statistics.mean(each), ttest_1samp(each, 0).confidence_interval().high)
    )
    assert not any(b"Zyxwv" in path.read_bytes() for path in out.rglob("*") if path.is_file())
    again = cli("sweep", config, "--out", out)
    assert "2 of them already finished" in again.err and "training" not in again.err and results(out) == gathered


def test_cells_share_the_clean_summariser(cli, base, tmp_path):
    config = watermarks(tmp_path / "grid.toml", base, 'trigger = ["=cf", "phrase-2"]\ncondition = ["masked"]')
    assert cli("sweep", config, "--out", tmp_path / "out").code == 0
    assert len(list((tmp_path / "out").rglob("shared/*/config.json"))) == 1
    assert {path.stem for path in (tmp_path / "out").glob("figure*")} == {f"figure-{n}" for n in (1, 2, 3, 4, 5, 7)}
    with (tmp_path / "out/table.csv").open() as file:
        assert {row["trigger"] for row in csv.DictReader(file)} == {"'=cf", "phrase-2"}


@pytest.mark.parametrize(
    ("grid", "reason"),
    [
        ("sede = [1]", "did you mean 'seed'"),
        ('seed = ["x"]', "not a value"),
        ("seed = 1", "must be a list"),
        ("seed = [0, -1]", "at least 0"),
    ],
)
def test_a_bad_grid_is_refused_before_any_cell_runs(cli, base, tmp_path, grid, reason):
    done = cli("sweep", watermarks(tmp_path / "grid.toml", base, grid), "--out", tmp_path / "out")
    assert done.code == 2 and reason in done.err and not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.long
def test_a_cluster_that_loses_a_worker_gives_the_same_results(cli, base, tmp_path):
    config = watermarks(tmp_path / "grid.toml", base, 'trigger = ["cf", "mn"]\ncondition = ["masked"]', epochs=12)
    out = tmp_path / "cluster"

    def kill_a_worker_in_mid_cell():
        deadline = time.monotonic() + 200
        while time.monotonic() < deadline:
            for marker in out.glob("cells/*/masked/.mechmask/training/checkpoint-*/whole"):
                lock = str(marker.parents[2] / "lock")
                for worker in cluster.workers.values():
                    if lock in (file.path for file in psutil.Process(worker.pid).open_files()):
                        os.kill(worker.pid, signal.SIGKILL)
                        return True
            time.sleep(0.01)

    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster, ThreadPoolExecutor(1) as thread:
        killed = thread.submit(kill_a_worker_in_mid_cell)
        done = cli("sweep", config, "--out", out, "--scheduler", cluster.scheduler_address)
        assert done.code == 0 and killed.result(), done.err
    assert cli("sweep", config, "--out", tmp_path / "here").code == 0
    assert results(out) == results(tmp_path / "here")
    for weights in (tmp_path / "here").glob("cells/*/masked/model.safetensors"):
        here, there = (
            mm.load(folder).W_E for folder in (weights.parent, out / weights.parent.relative_to(tmp_path / "here"))
        )
        assert (here - there).abs().max() < 1e-6
