import json

import oracle
import pytest
import tiny
import transformers

import mechmask as mm


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A model, and the same with other MLPs."""
    folder, hf = tmp_path_factory.mktemp("pair"), tiny.model()
    return tiny.save(folder / "one", hf), tiny.save(folder / "two", oracle.grafted(hf, tiny.model(seed=1), ["mlp"]))


def test_the_page_opens_with_the_part_that_holds_the_difference(cli, folders, data, tmp_path):
    done = cli("diff", *folders, data, "--name", "Ann Lee", "--out", tmp_path / "out")
    assert done.code == 0 and "MLPs closes more of that gap than any other part: 100%" in " ".join(done.err.split())
    run = mm.load_run(tmp_path / "out")
    assert run.array("weights")["first"].overall.values.nonzero()[0].tolist() == [2]
    texts = [json.loads(line)["text"] for line in data.read_text().splitlines() if "Ann" in line]
    hf, scores = transformers.AutoModelForCausalLM.from_pretrained(folders[1]), []
    for example in (mm.encode(tiny.tokenizer(), text, "Ann Lee") for text in texts):
        scores += [oracle.log_probs(hf, example.ids)[p - 1, example.ids[p]].item() for p in example.protected_positions]
    found = run.array("grafts")["first"].sel(graft="mlp", tokens="protected")
    assert found == pytest.approx(sum(scores) / len(scores), abs=1e-4)


def test_without_data_it_reads_the_weights_and_scores_any_terms(cli, folders, tmp_path, monkeypatch):
    assert cli("diff", *folders, "--protect", "Ann Lee", "--out", tmp_path / "terms").code == 0
    assert "grafts" in mm.load_run(tmp_path / "terms").results["arrays"]["first"]
    assert "need DATA" in cli("diff", *folders, "--pattern", "a", "--out", tmp_path / "pattern").err
    monkeypatch.setattr("mechmask.lens.load", lambda *args, **options: pytest.fail("loaded"))
    done = cli("diff", folders[0], folders[0], "--out", tmp_path / "same")
    assert done.code == 0 and "the same weights" in done.err


def test_unlike_models_are_refused_before_a_folder_is_made(cli, folders, tmp_path):
    done = cli("diff", folders[0], tiny.save(tmp_path / "llama", tiny.model("llama")), "--out", tmp_path / "out")
    assert done.code == 2 and "differ in architecture" in done.err and not (tmp_path / "out").exists()


@pytest.mark.slow
def test_its_page_opens_offline(cli, folders, data, tmp_path, visit):
    assert cli("diff", *folders, data, "--out", tmp_path / "out").code == 0
    assert visit(tmp_path / "out/report.html").locator(".js-plotly-plot").count() == 5
