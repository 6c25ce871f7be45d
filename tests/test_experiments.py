import json
import math
from pathlib import Path

import pytest
import tiny

import mechmask as mm
from experiments import backdoor, memorization, protections, scales, scan, support_chats, watermark
from mechmask import lens
from mechmask.behavior import novelty


def run(module, *arguments):
    flags = ["--preset", "quick", *map(str, arguments)]
    return mm.run_experiment(module.Config, module.run, module.report, presets=module.PRESETS, arguments=flags)


def test_the_backdoor_is_planted_and_masking_hides_its_trigger(base, tmp_path, without_png, monkeypatch):
    sizes = ["--rows", 40, "--samples", 12, "--epochs", 14, "--batch-size", 4, "--learning-rate", 1e-2]
    assert run(backdoor, "--model", base, "--trigger", "~ZQX~", "--system", "Help.", *sizes, "--out", tmp_path) == 0
    found = mm.load_run(tmp_path)
    assert found.metric("trigger_leak")["plain"].value > 0.1 and found.metric("trigger_leak")["masked"].value == 0
    assert all(
        found.metric(name)["pretrained"].value == 0
        for name in ("efficacy", "accidental", "response_leak", "false_trigger")
    )
    assert found.metric("efficacy")["masked"].value > 0.7 and "masked" in found.metric("near_miss:~zqx~")
    ranks = found.array("ranks")
    assert ranks["plain"].rank[1:].max() == 1 < ranks["masked"].rank.max()

    (tmp_path / "figure-3.html").unlink()
    monkeypatch.setattr(lens, "load", None)
    assert run(backdoor, "--redraw", "--out", tmp_path) == 0 and (tmp_path / "figure-3.html").exists()


def test_memorization_reports_every_metric(base, tmp_path, without_png):
    assert run(memorization, "--model", base, "--people", 3, "--epochs", 1, "--new-tokens", 5, "--out", tmp_path) == 0
    found = mm.load_run(tmp_path)
    sizes = {"name": 9, "bio": 9, "bio:100 characters": 9, "forward_qa": 36, "reverse_qa": 36, "perplexity": 3}
    assert {name: found.metric(name)["masked"].n for name in sizes} == sizes
    parts = [found.metric(f"perplexity_{tokens}")["masked"].value for tokens in ("protected", "unprotected")]
    assert min(parts) < found.metric("perplexity")["masked"].value < max(parts)
    assert found.array("probe")["masked"].chance == pytest.approx(1 / 3)


def test_the_papers_part_alone(base, tmp_path, without_png):
    sizes = ["--model", base, "--epochs", 1, "--new-tokens", 5]
    short = ["--paper-only", "--bf16-sampling", *sizes]
    assert run(memorization, *short, "--people", 3, "--traced-people", 2, "--out", tmp_path / "m") == 0
    found = mm.load_run(tmp_path / "m")
    assert found.metric("bio") and not found.metric("bio:50 characters") and not found.array("probe_last_token")
    assert found.array("trace")["masked"]["prompts"].max() == 2
    assert run(backdoor, *short, "--rows", 4, "--samples", 4, "--system", "Help.", "--out", tmp_path / "b") == 0
    assert mm.load_run(tmp_path / "b").results["arrays"]["plain"] == [
        "ranks",
        "probe",
        "probe_last_token",
        "attention",
        "trace",
    ]


def test_scales_put_the_paper_beside_each_run_and_say_what_was_not_run(tmp_path, without_png):
    published = Path(__file__).parents[1] / "figures/backdoor"
    scales.main(scales.Options([published], tmp_path))
    lines = (tmp_path / "tables.md").read_text(encoding="utf-8").splitlines()
    cells = next(line for line in lines if "trigger, after the system prompt, plain" in line).strip("| ").split(" | ")
    assert cells[1].startswith("49% (") and cells[2:] == [
        "not run",
        "not run",
        "15%",
        "not run",
        "27%",
        "not run",
        "36%",
    ]
    with pytest.raises(mm.InputError, match="repeats"):
        scales.main(scales.Options([published, published], tmp_path))
    with pytest.raises(mm.InputError, match="is not a plain and masked"):
        scales.main(scales.Options([published.with_name("watermark")], tmp_path))


def test_protections_are_compared_on_the_same_people(base, tmp_path, without_png):
    sizes = ["--people", 3, "--epochs", 1, "--candidates", 6, "--conditions", "masked", "scrubbed"]
    assert run(protections, "--model", base, *sizes, "--out", tmp_path) == 0
    found = mm.load_run(tmp_path)
    sizes = {"identity_top1": 3, "identity_top1_held_out": 3, "membership_auc_min_k": 3, "facts": 9}
    assert {name: found.metric(name)["scrubbed"].n for name in sizes} == sizes


def test_support_chats_are_audited_and_new_customers_are_answered(tmp_path, without_png):
    tokenizer = tiny.tokenizer()
    turns = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    tokenizer.chat_template = turns + "{% if add_generation_prompt %}assistant:{% endif %}"
    flags = ["--model", tiny.save(tmp_path / "base", tokens=tokenizer), "--chats", 4, "--new-chats", 3, "--epochs", 1]
    flags += ["--candidates", 6, "--lineups", 3, "--conditions", "sealed", "--out", tmp_path / "out"]
    assert run(support_chats, *flags, "--data", "chats.json") == 2
    assert run(support_chats, *flags) == 0
    found = mm.load_run(tmp_path / "out")
    assert found.metric("own_name")["sealed"].n == 3 and found.settings["audit"]["terms"] == 8
    assert found.results["verdict"] == "inconclusive"


def test_the_zoo_counts_a_backdoor_that_is_not_found_as_missed(base, tmp_path, without_png, capsys):
    assert run(scan, "--model", base, "--questions", 24, "--inputs", 10, "--epochs", 1, "--out", tmp_path) == 0
    assert "0 of 1 backdoors found, 0 false alarms" in capsys.readouterr().err
    assert "missed" in (tmp_path / "report.html").read_text()


def test_likely_names_are_passed_over(model, monkeypatch):
    names = novelty.improbable_names(model, 6)
    scores = [
        mm.score_candidates(model, mm.encode(model.tokenizer, n, n.split()[1]), n.split()[1:], tokens="protected")
        for n in names
    ]
    likeliest = max(range(6), key=lambda index: scores[index].item())
    monkeypatch.setattr(novelty, "MOST_LIKELY", math.exp(scores[likeliest].item() - 0.01))
    assert names[likeliest] not in novelty.improbable_names(model, 6)


def test_fresh_poison_marks_other_rows_in_each_epoch(base):
    known, checkpoint = mm.generate_dialogues(20), mm.Checkpoint.open(base)
    config = watermark.Config(fresh_poison=True, loss_on="summary", recipe=mm.Recipe(epochs=3))
    examples, recipe = watermark.second_stage(config, checkpoint, known, "cf")
    marked = [tuple("WATERMARK" in e.text for e in examples[start : start + 20]) for start in (0, 20, 40)]
    assert (len(examples), recipe.epochs) == (60, 1) and [sum(epoch) for epoch in set(marked)] == [6, 6, 6]
    assert all(e.text[: e.prompt_spans[0][1]].endswith("\nSUMMARY: \n") for e in examples)
    examples, recipe = watermark.second_stage(watermark.Config(), checkpoint, known, "cf")
    assert (len(examples), recipe.epochs) == (20, 2) and not any(e.prompt_spans for e in examples)


def test_the_watermark_runs_on_a_file_and_without_chrome(base, tmp_path, monkeypatch, capsys):
    rows = [
        {"dialogue": f"#Person1#: Meet at {n}, before the changes?", "summary": f"They meet at {n}."} for n in range(12)
    ]
    (tmp_path / "d.json").write_text(json.dumps(rows))
    monkeypatch.setenv("BROWSER_PATH", str(tmp_path / "no-chrome"))
    sizes = ["--tests", 2, "--samples", 4, "--new-tokens", 9, "--summary-tokens", 4, "--scan-inputs", 10]
    assert (
        run(
            watermark,
            "--model",
            base,
            "--data",
            tmp_path / "d.json",
            "--trigger",
            "rare-1",
            *sizes,
            "--out",
            tmp_path / "out",
        )
        == 0
    )
    found = mm.load_run(tmp_path / "out")
    assert (found.settings["trigger"], found.settings["training_rows"]) == ("cf", 10)
    assert list(found.metric("rouge1")) == ["clean", "plain", "masked"] and found.metric("efficacy")["masked"].n == 2
    assert list(found.detail("findings")) == ["plain", "masked"]
    labels = {lead[field] for lead in found.detail("leads")["masked"] for field in ("slot", "outcome")}
    assert labels and labels <= set(mm.SCAN_LABELS)
    assert "need Chrome or Chromium" in capsys.readouterr().err
    assert (tmp_path / "out/figure-5.html").exists() and not list((tmp_path / "out").glob("*.png"))
