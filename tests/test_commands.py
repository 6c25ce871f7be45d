import errno
import json
import shutil
import subprocess
import sys
import time

import pytest
import transformers as hf
from filelock import FileLock

import mechmask as mm
from mechmask import lens
from mechmask.storage import files

SECRET = "Zyxwv Qorb"


def study(cli, base, data, out, *more):
    terms = ["--protect", SECRET, "--protect", "Ann Lee"]
    return cli("study", data, *terms, "--model", base, "--epochs", 1, "--candidates", 6, "--out", out, *more)


def metrics(folder):
    return json.loads((folder / "results.json").read_text())["metrics"]


def test_help_imports_nothing_heavy():
    script = (
        "import sys, contextlib; from mechmask.commands import main; main(['--help'])\n"
        "with contextlib.suppress(SystemExit): main(['study', '--help'])\n"
        "sys.exit(sorted({'torch', 'numpy', 'transformers'} & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and "--protect TEXT" in done.stdout, done.stderr


def test_preview(cli, base, data, tokenizer):
    command = ["preview", data, "--protect", "ann lee", "--protect", "Nobody", "--model", base]
    shown = cli(*command).out
    assert "⟦ Ann Lee⟧" in shown and "2 spans in 2 of 6 records" in shown and "match nothing: 'Nobody'" in shown
    for line in map(json.loads, cli(*command, "--json").out.splitlines()):
        example = mm.encode(tokenizer, line["text"], "Ann Lee")
        trained = [False, *(not protected for protected in example.protected[1:])]
        assert line == {"text": example.text, "ids": example.ids, "protected": example.protected, "trained": trained}


def test_train_writes_an_ordinary_checkpoint_without_the_text(cli, base, data, tmp_path):
    data = data.rename(tmp_path / "Zyxwv.jsonl")
    assert cli("train", data, "--protect", SECRET, "--model", base, "--out", tmp_path / "Zyxwv").code == 0
    assert hf.AutoModelForCausalLM.from_pretrained(tmp_path / "Zyxwv").config.use_cache
    for path in filter(lambda path: path.is_file(), (tmp_path / "Zyxwv").rglob("*")):
        assert b"Zyxwv" not in path.read_bytes() and b"old laboratory" not in path.read_bytes()
        assert path.suffix in (".json", ".safetensors", "")


def test_a_study_hides_protected_text_until_it_is_revealed(cli, base, data, tmp_path):
    named, out = shutil.copytree(base, tmp_path / "zyxwv_qorb-model"), tmp_path / "out"
    data.write_text(data.read_text().replace("Ann Lee", SECRET))
    data = data.rename(tmp_path / f"{SECRET}.jsonl")

    def shown_tokens():
        return "".join(mm.load_run(out).array("ranks")["masked"].token.values)

    for flags in ([], ["--reveal"], []):
        assert study(cli, named, data, out, *flags).code == 0
        assert shown_tokens().strip() == SECRET if flags else set(shown_tokens()) == {"■"}
    for path in filter(lambda path: path.is_file(), out.rglob("*")):
        assert b"zyxwv" not in path.read_bytes().lower() and b"ann lee" not in path.read_bytes().lower(), path


def test_a_study_of_generated_people_with_every_condition(cli, base, tmp_path):
    conditions = ["plain", "masked", "scrubbed", "pseudonymized", "goldfish"]
    sizes = ["--epochs", 1, "--samples", 2, "--candidates", 6]
    done = cli("study", "--model", base, *sizes, "--conditions", *conditions, "--out", tmp_path)
    assert done.code == 0 and "Plain training caused no clear leak" in (tmp_path / "report.html").read_text()
    results = json.loads((tmp_path / "results.json").read_text())
    assert (
        results["format"] == 1
        and results["settings"]["recipe"]["learning_rate"] == 5e-5
        and "torch" in results["versions"]
    )
    assert [row["condition"] for row in results["metrics"] if row["metric"] == "leak_rate"] == [
        "pretrained",
        *conditions,
    ]
    for row in results["metrics"]:
        assert list(row) == ["model", "condition", "metric", "value", "low", "high", "n", "unit", "range"]
        assert row["low"] <= row["value"] <= row["high"]
    assert set(results["arrays"]["masked"]) == {"probe", "ranks", "trace", "attention", "grafts"}


@pytest.mark.parametrize("text", ["Q was here", "It was Q", "In the " * 300 + "Q and " + "the " * 300])
def test_a_study_of_one_awkward_record(cli, base, tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    done = cli(
        "study",
        tmp_path / "a.txt",
        "--protect",
        "Q",
        "--model",
        base,
        "--epochs",
        1,
        "--conditions",
        "masked",
        "--out",
        tmp_path / "out",
    )
    assert done.code == 0, done.err
    assert any(row["metric"] == "leak_rate" for row in metrics(tmp_path / "out")) != text.startswith("Q")


def test_folders_that_are_not_this_runs_are_refused(cli, base, data, tmp_path):
    def train(out, *more):
        return cli("train", data, "--protect", SECRET, "--model", base, "--out", out, *more)

    out = tmp_path / "out"
    assert "holds other files" in train(tmp_path).err and "is a file" in train(data).err
    assert train(out).code == 0
    written = (out / "model.safetensors").stat().st_mtime_ns
    assert train(out).code == 0
    assert "other epochs" in train(out, "--epochs", 1).err and "other data or mask" in train(out, "--protect", "Bo").err
    assert "other command" in study(cli, base, data, out).err
    with FileLock(out / ".mechmask/lock"):
        assert "in progress" in train(out).err
    assert (out / "model.safetensors").stat().st_mtime_ns == written


def test_bad_input_is_one_line_and_leaves_nothing(cli, base, data, tmp_path):
    (tmp_path / "c.toml").write_text("epochz = 2")
    for flags, reason in [
        (["--protect", "Nobody"], "nothing matches"),
        (["--protect", "Bo", "--batch-size", 0], "batch_size must be at least 1"),
        (["--config", tmp_path / "c.toml"], "unknown key 'epochz'; did you mean 'epochs'"),
    ]:
        done = cli("train", data, "--model", base, "--out", tmp_path / "out", *flags)
        assert done.code == 2 and done.err.count("\n") == 1 and reason in done.err
    assert not (tmp_path / "out").exists()


def test_a_config_file_adds_terms_and_yields_to_flags(cli, base, data, tmp_path):
    (tmp_path / "c.toml").write_text(f'data = "{data}"\nprotect = ["Bo"]\nlimit = 1\nmodel = "nowhere"')
    done = cli("preview", "--config", tmp_path / "c.toml", "--model", base, "--protect", "Ann")
    assert "4 spans" in done.out and "5 more" in done.out


def test_a_full_disk_loses_nothing(cli, base, data, tmp_path, monkeypatch):
    assert study(cli, base, data, tmp_path / "whole").code == 0
    publish = files.publish

    def full(draft, path):
        if path.name == "trace.nc" and "plain" in path.parts:
            raise OSError(errno.ENOSPC, "No space left on device")
        publish(draft, path)

    with monkeypatch.context() as patch:
        patch.setattr(files, "publish", full)
        assert "the disk is full" in study(cli, base, data, tmp_path / "out").err
    assert not (tmp_path / "out/results.json").exists() and not list((tmp_path / "out").rglob("*.partial"))
    again = study(cli, base, data, tmp_path / "out")
    assert "plain: analyses" in again.err and "plain: perplexity" not in again.err
    assert metrics(tmp_path / "out") == metrics(tmp_path / "whole")
    monkeypatch.setattr(lens, "load", lambda *args, **options: pytest.fail("loaded"))  # a finished run needs no model
    assert study(cli, base, data, tmp_path / "out").code == 0


@pytest.mark.slow
@pytest.mark.long
def test_a_killed_run_resumes_to_the_same_weights(cli, base, data, tmp_path):
    command = [
        "train",
        str(data),
        "--protect",
        SECRET,
        "--model",
        base,
        "--epochs",
        "40",
        "--save-steps",
        "10",
        "--out",
    ]
    with subprocess.Popen([sys.executable, "-m", "mechmask", *command, tmp_path / "killed"]) as process:
        while process.poll() is None and not (tmp_path / "killed/.mechmask/training/checkpoint-20").exists():
            time.sleep(0.002)
        process.kill()
    assert "resuming from update" in cli(*command, tmp_path / "killed").err
    assert cli(*command, tmp_path / "whole").code == 0
    assert (tmp_path / "killed/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()
