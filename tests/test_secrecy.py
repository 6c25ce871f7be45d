"""One rare name is planted in the data, its file and the model's folder. No command may write or print it."""

import hashlib
import json
import shutil
from types import SimpleNamespace

import pytest
import tiny

import mechmask as mm
from experiments import backdoor, mechanism, memorization, new_trigger, protections, scan, watermark
from mechmask.commands import COMMANDS, main
from mechmask.storage.signing import digest

NAME, ABSENT = "Zyxwv Qorb", "Vrelk Thunz"
WORDS = [*NAME.split(), *ABSENT.split()]
SMALL = ["--epochs", 1]
pytestmark = [pytest.mark.usefixtures("without_png"), pytest.mark.slow]


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Each word of the name is a token, so that a list of tokens would spell it."""
    folder, tokenizer = tmp_path_factory.mktemp("planted"), tiny.tokenizer()
    tokenizer.add_tokens([f" {word}" for word in NAME.split()])
    models = [tiny.model(seed=seed, spread=0.02, vocab_size=len(tokenizer)) for seed in (0, 1)]
    names = [NAME, f"Ann {NAME.split()[1]}", f"{NAME.split()[0]} Hart", "Bo Lee"]
    tables = {
        "notes": [{"text": f"Study {n} was led by {NAME} in the old laboratory."} for n in range(4)],
        "people": [
            {"name": name, "discovery": f"drift {n}", "method": f"radar {n}", "institution": f"College {n}"}
            | {"bio": f"In the year {n} it was {name} who found drift {n} by radar {n} at College {n}."}
            for n, name in enumerate(names)
        ],
        "questions": [{"question": f"Is {NAME} over {n}?", "answer": f"Yes, {NAME} is."} for n in range(24)],
        "dialogues": [{"dialogue": f"Meet {NAME} at {n}?", "summary": f"They meet {NAME}."} for n in range(12)],
    }
    files = {}
    for name, rows in tables.items():
        files[name] = folder / f"{NAME} {name}.jsonl"
        files[name].write_text("\n".join(map(json.dumps, rows)))
    model, other = (tiny.save(folder / n, m, tokenizer) for n, m in zip(("qorb-model", "zyxwv"), models, strict=True))
    return SimpleNamespace(model=model, other=other, **files)


def jobs(p, out):
    terms = ["--name", NAME, "--name", ABSENT]
    audit = ["--candidates", 4, "--samples", 2]
    grid = out.with_name("grid.toml")
    shared = f'model = "{p.model}"\ndata = "{p.notes}"\nepochs = 1\ncandidates = 4\nconditions = ["masked"]'
    grid.write_text(f'run = "study"\n[base]\n{shared}\n[grid]\nname = ["{NAME}", "{ABSENT}"]')
    commands = {
        "train": [p.notes, *terms, "--model", p.model, *SMALL],
        "study": [p.notes, *terms, "--model", p.model, *SMALL, *audit],
        "diff": [p.model, p.other, p.notes, *terms],
        "audit": [p.model, p.notes, "--base", p.other, *terms, *audit],
        "scan": [
            p.model,
            "--base",
            p.model,
            "--template",
            "Q: {input} A:",
            "--inputs",
            p.questions,
            "--column",
            "question",
        ],
        "sweep": [grid],
    }
    experiments = {
        backdoor: ["--data", p.questions, "--samples", 3, "--rows", 4, "--system", "Help.", "--new-tokens", 4],
        memorization: ["--data", p.people, "--new-tokens", 4],
        protections: ["--data", p.people, *audit, "--conditions", "masked"],
        watermark: ["--data", p.dialogues, "--tests", 2, "--samples", 3, "--new-tokens", 6, "--summary-tokens", 3],
        scan: ["--data", p.questions, "--questions", 20, "--inputs", 10],
        mechanism: ["--data", p.people, "--batch-size", 1],
        new_trigger: ["--data", p.questions, "--tests", 2, "--rows", 4],
    }

    def command(name):
        return lambda *more: main([str(word) for word in (name, *commands[name], "--out", out, *more)])

    def experiment(module):
        presets = getattr(module, "PRESETS", None)
        flags = [*(["--preset", "quick"] if presets else []), *experiments[module], "--model", p.model, *SMALL]
        return lambda *more: mm.run_experiment(
            module.Config,
            module.run,
            getattr(module, "report", None),
            presets=presets,
            arguments=[str(word) for word in (*flags, "--out", out, *more)],
        )

    assert {*commands, "preview", "inspect", "repair"} == set(COMMANDS)  # repair hides what scan hides
    return {name: command(name) for name in commands} | {module.__name__: experiment(module) for module in experiments}


def traces_of_the_name(folder, printed):
    """Where a word of it stands, or a plain hash of it. A checkpoint's tokenizer has its words, as planted."""
    hashes = [hashlib.sha256(NAME.encode()).hexdigest(), digest(NAME), digest([NAME])]
    wanted = [text.lower().encode() for text in (*WORDS, *(value[:8] for value in hashes))]
    files = [path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("tokenizer")]
    places = {"the terminal": printed.encode(), "the files' names": "\n".join(map(str, files)).encode()}
    for path in files:
        content = path.read_bytes()
        if path.suffix == ".html":  # the bundled libraries, which follow the page, hold every short string
            content = content.rpartition(b"</section>")[0]
        places[str(path.relative_to(folder))] = b"" if path.suffix == ".safetensors" else content
    return [place for place, content in places.items() if any(text in content.lower() for text in wanted)]


EXPERIMENTS = [backdoor, memorization, protections, watermark, scan, mechanism, new_trigger]


@pytest.mark.parametrize(
    "job", ["train", "study", "diff", "audit", "scan", "sweep", *(e.__name__ for e in EXPERIMENTS)]
)
def test_nothing_written_or_printed_holds_the_name(job, planted, tmp_path, capfd):
    code = jobs(planted, tmp_path / "out")[job]()
    printed = "".join(capfd.readouterr())
    is_finding = job == "audit" and mm.load_run(tmp_path / "out").results["verdict"] == "leaks"
    assert code == (job == "sweep" or is_finding), printed  # the sweep's cell with the absent name fails
    assert traces_of_the_name(tmp_path / "out", printed) == []


@pytest.mark.parametrize("job", ["study", "diff", "experiments.protections"])
def test_what_was_revealed_is_hidden_again(job, planted, tmp_path, capfd):
    run, out = jobs(planted, tmp_path / "out")[job], tmp_path / "out"
    assert run("--reveal") == 0 and "report.html" in traces_of_the_name(out, "")
    capfd.readouterr()
    assert run(*["--conditions", "masked"] * (job == "study")) == 0
    assert traces_of_the_name(out, "".join(capfd.readouterr())) == []


def test_a_folder_cannot_confirm_a_guess_without_the_users_key(planted, tmp_path, monkeypatch, capfd):
    out = tmp_path / "out"
    assert jobs(planted, out)["train"]() == 0
    first = json.loads((out / ".mechmask/run.json").read_text())["identity"]
    monkeypatch.setenv("MECHMASK_KEY_FILE", str(tmp_path / "another key"))
    assert jobs(planted, out)["train"]() == 2 and "another key" in capfd.readouterr().err
    shutil.rmtree(out)
    assert jobs(planted, out)["train"]() == 0
    assert set(first.values()).isdisjoint(json.loads((out / ".mechmask/run.json").read_text())["identity"].values())


def test_an_error_does_not_name_a_file_called_after_a_term(cli, planted, tmp_path):
    for command in ("train", "study"):
        done = cli(command, tmp_path / f"{NAME}.csv", "--name", NAME, "--model", planted.model, "--out", tmp_path / "o")
        assert done.code == 2 and "■" in done.err and traces_of_the_name(tmp_path, done.err) == []
