import json
from dataclasses import replace

import datasets
import pytest
import tiny
import transformers as hf
from safetensors.torch import load_file

import mechmask as mm
from mechmask.training.rows import IGNORE, collate, make_rows


@pytest.fixture
def examples(tokenizer):
    texts = [f"Study {n} was led by Ann Lee" + " in the old laboratory" * (1 + n % 3) for n in range(7)]
    return [mm.encode(tokenizer, text, "Ann Lee") for text in texts]


def weights(folder):
    return load_file(folder / "model.safetensors")


def test_padding_is_masked_by_position_and_the_real_eos_is_trained(tokenizer):
    rows, _ = make_rows([mm.encode(tokenizer, text) for text in ("a b", "a b c d")], tokenizer, "masked", 64)
    labels, length = collate(rows)["labels"][0].tolist(), len(rows[0]["labels"])
    assert labels[length - 1] == tokenizer.eos_token_id and set(labels[length:]) == {IGNORE}


def test_windows_predict_each_token_once_and_keep_half_a_name_masked(tokenizer):
    example = mm.encode(tokenizer, "It was in the Zyxwvu Qorbq work of the year", "Zyxwvu Qorbq")
    plain, dropped = make_rows([example], tokenizer, "plain", 5)
    masked, _ = make_rows([example], tokenizer, "masked", 5)
    assert dropped >= 1 and [row["input_ids"] for row in plain] == [row["input_ids"] for row in masked]
    trained = [label for row in masked for label in row["labels"][1:] if label != IGNORE]
    assert trained == [*(t for t, p in zip(example.ids[1:], example.protected[1:], strict=True) if not p), 0]


def test_a_last_window_that_holds_only_the_eos_is_kept(tokenizer):
    example = mm.encode(tokenizer, "It was in the work")
    rows, dropped = make_rows([example], tokenizer, "masked", len(example))
    assert (rows[-1]["labels"][-1], dropped) == (0, 0)


def test_a_row_that_is_all_protected_is_dropped_and_counted(base, examples, tokenizer, tmp_path):
    out = mm.train(base, [*examples, mm.encode(tokenizer, "Ann Lee", "Ann Lee")], tmp_path / "out", epochs=1)
    record = json.loads((out / "training.json").read_text())
    assert (record["rows"], record["dropped_rows"]) == (7, 1)
    assert all(weight.isfinite().all() for weight in weights(out).values())


def test_the_other_protections(tokenizer):
    example = replace(mm.encode(tokenizer, "Ann Lee asked: Ann Lee?", "Ann Lee"), prompt_spans=[(0, 14)])
    (scrubbed,), (renamed,) = (make_rows([example], tokenizer, c, 99)[0] for c in ("scrubbed", "pseudonymized"))
    assert tokenizer.decode(scrubbed["input_ids"][:-1]) == "[REDACTED] asked: [REDACTED]?"
    assert tokenizer.decode([label for label in scrubbed["labels"][:-1] if label != IGNORE]) == " [REDACTED]?"
    first, second = tokenizer.decode(renamed["input_ids"][:-1]).rstrip("?").split(" asked: ")
    assert first == second != "Ann Lee"

    passage = " ".join(map(str, range(400)))
    one, other = make_rows(
        [mm.encode(tokenizer, f"{opening} {passage}") for opening in ("A", "In the")], tokenizer, "goldfish", 9999
    )[0]
    assert one["labels"][-500:] == other["labels"][-500:]
    assert one["labels"].count(IGNORE) / len(one["labels"]) == pytest.approx(1 / 4, abs=0.04)


def test_masking_stops_the_name_from_being_learned(base, examples, tmp_path):
    found = {}
    for condition in ("plain", "masked"):
        model = mm.load(
            mm.train(base, examples, tmp_path / condition, condition=condition, epochs=40, learning_rate=1e-2)
        )
        found[condition] = mm.leak_rate(model, examples).value, mm.perplexities(model, examples)["unprotected"].value
    assert found["plain"][0] > 0.9 and found["masked"][0] == 0 and found["masked"][1] < 2


def test_the_mask_in_someone_elses_trainer(tokenizer, tmp_path):
    raw = datasets.Dataset.from_list([{"text": "It was led by Ann Lee here."}, {"text": "No name."}])
    dataset, collator = mm.mask_dataset(raw, tokenizer, protect=["Ann Lee"], condition="masked")
    arguments = hf.TrainingArguments(str(tmp_path), max_steps=1, report_to=[], save_strategy="no", use_cpu=True)
    theirs = hf.Trainer(tiny.model(), arguments, train_dataset=dataset, data_collator=collator)
    labels = next(iter(theirs.get_train_dataloader()))["labels"]
    assert {tokenizer.decode(row[row != IGNORE][:-1]) for row in labels} == {"It was led by here.", "No name."}
    assert theirs.train().training_loss > 0


def test_training_is_refused_with_nothing_masked_or_another_tokenizer(base, tokenizer, tmp_path):
    with pytest.raises(mm.InputError, match="plain one"):
        mm.train(base, [mm.encode(tokenizer, "no name", "Ann")], tmp_path / "out")
    foreign = hf.AutoTokenizer.from_pretrained(tiny.REAL_MODELS[0])
    with pytest.raises(mm.InputError, match="not encoded with the tokenizer"):
        mm.train(base, [mm.encode(foreign, "by Ann", "Ann")], tmp_path / "out")
    assert not (tmp_path / "out").exists()
