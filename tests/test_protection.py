"""Every protected character is found, from every kind of source."""

import json
from functools import partial

import pytest
import tiny
import torch
import transformers as hf
from files import read_corpus, read_examples, secrets

import mechmask as mm
from mechmask.behavior.leaks import share_containing

SSN = r"\b\d{3}-\d{2}-\d{4}\b"
CHATML = (
    "<|im_start|>system\nYou are an AI made by Acme Labs.<|im_end|>\n{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content | tojson if m.role == 'tool' else m.content | trim }}<|im_end|>\n{% endfor %}"
)


@pytest.fixture
def read(tmp_path, tokenizer):
    return partial(read_examples, tmp_path, tokenizer)


@pytest.fixture
def chatml():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = CHATML
    return tokenizer


def chat(**turns):
    return {"messages": [{"role": role, "content": content} for role, content in turns.items()]}


def test_one_string_is_one_value_and_a_path_may_be_a_string(read, tmp_path):
    (tmp_path / "t.txt").write_text("Cy Doe")
    row = {"text": "a n Ann, Ray, Doe, 77, Eve", "who": "Eve"}
    options = {"protect": "Ann", "name": "Bob Ray", "name_file": str(tmp_path / "t.txt"), "pattern": r"\d+"}
    assert secrets(read("a.jsonl", row, **options, protect_column="who")) == [["Ann", "Ray", "Doe", "77", "Eve"]]
    assert mm.Protection(protect=(term for term in ["Ann"])) == mm.Protection(protect=["Ann"], ner=None)
    with pytest.raises(mm.InputError, match="protect takes text, not int"):
        mm.Protection(protect=[7])


def test_repeated_files_and_columns_add_up(cli, base, tmp_path):
    words = ["Aa", "Bb", "Cc", "Dd", "Ee", "Ff", "Gg", "Hh", "Ii", "Jj"]
    row = {"text": " - ".join(words), **dict(zip("efgh", words[4:], strict=False)), "i": [[40, 42]], "j": [[45, 47]]}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    for word in words[:4]:
        (tmp_path / word).write_text(word)
    values = [*(tmp_path / word for word in words[:4]), *"efghij"]
    options = ["protect-file", "name-file", "protect-column", "name-column", "spans-column"]
    flags = [f"--{options[index // 2]}={value}" for index, value in enumerate(values)]
    assert "10 spans" in cli("preview", tmp_path / "a.jsonl", "--model", base, *flags).out


@pytest.mark.parametrize("between", ["; ", ", ", " | ", "\n", " / ", " and "])
def test_each_term_of_a_cell_is_found_even_if_the_whole_cell_is_too(read, between):
    cell = f"Cy Doe{between}Eva Kim"
    for option in ("protect_column", "name_column"):
        (found,) = secrets(read("a.jsonl", {"text": f"To {cell}. Then Eva Kim left.", "c": cell}, **{option: "c"}))
        assert "Cy Doe" in found[0] and "Eva Kim" in found[-2] and found[-1] == "Eva Kim"


def test_a_name_column_protects_parts_and_a_cell_keeps_its_own_punctuation(read):
    row = {"text": "Cy and Doe, |TAG|, 1,500 or 500, 12", "who": "Doe, Cy", "tag": ["|TAG|", "1,500"], "n": 12.0}
    assert secrets(read("a.jsonl", row, name_column="who", protect_column=["tag", "n"])) == [
        ["Cy", "Doe", "|TAG|", "1,500", "12"]
    ]


def test_a_pattern_sees_each_field_and_each_line_by_itself(read, chatml):
    row = {"prompt": "Mine is 222-33-4444", "completion": "555-66-7777is yours, or 888-99-0000"}
    assert secrets(read("a.jsonl", row, pattern=SSN)) == [["222-33-4444", "888-99-0000"]]
    assert secrets(read("a.txt", "ID1 a\r\nID2 b ID3\r\n", pattern=[r"^ID\d", r"a$"])) == [["ID1", "a"], ["ID2"]]
    row = chat(user=" ID1 ", tool="x\n222-33-4444", assistant="To kim@a.org")
    assert secrets(read("a.jsonl", row, None, chatml, pattern=[r"^ID\d", SSN, r"\S+@\S+"])) == [
        ["ID1", "222-33-4444", "kim@a.org"]
    ]


def test_what_a_chat_template_escapes_is_found_and_its_own_words_are_spared(read, chatml):
    row = chat(user="I am Im Ai.", tool='Cy\nDoe, "Red" Hart')
    found = read("a.jsonl", row, None, chatml, name="Im Ai", protect=["Cy Doe", '"Red" Hart', "Acme Labs"])
    assert secrets(found) == [["Acme Labs", "Im Ai", r"Cy\nDoe", r"\"Red\" Hart"]]


@pytest.mark.parametrize(("encoding", "unit"), [("utf-32-le", 4), ("utf-16-le", 2), ("utf-8", 1)])
@pytest.mark.parametrize("emoji", range(1, 9))
def test_offsets_in_any_unit_cover_the_name(read, encoding, unit, emoji):
    before = "🎂" * emoji + " For "
    text = before + "Eva Kimura, congratulations notwithstanding everything"
    start = len(before.encode(encoding)) // unit
    stated = {"start": start, "end": start + 10, "text": "Eva Kimura"}
    assert secrets(read("a.jsonl", {"text": text, "s": [stated]}, spans_column="s")) == [["Eva Kimura"]]
    (example,) = read("a.jsonl", {"text": text, "s": [[start, start + 10]]}, spans_column="s")
    assert any(a <= len(before) and len(before) + 10 <= b for a, b in example.spans)


def test_a_classifier_finds_the_whole_name_after_punctuation(read, tmp_path):
    """A byte-level tagger that knows only the token "n" of Ann."""
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    labels = {"id2label": {0: "O", 1: "I-PER"}, "label2id": {"O": 0, "I-PER": 1}}
    sizes = {"hidden_size": 2, "num_attention_heads": 1, "num_hidden_layers": 1, "intermediate_size": 2}
    tagger = hf.RobertaForTokenClassification(hf.RobertaConfig(vocab_size=len(tokenizer), **sizes, **labels))
    with torch.no_grad():
        for name, weight in tagger.named_parameters():
            weight.fill_("LayerNorm.weight" in name)
        tagger.classifier.weight.copy_(torch.eye(2))
        tagger.roberta.embeddings.word_embeddings.weight[:, 0] = 1
        tagger.roberta.embeddings.word_embeddings.weight[tokenizer.convert_tokens_to_ids("n"), 1] = 9
    folder = tiny.save(tmp_path / "tagger", tagger, tokenizer)
    rows = [{"text": text} for text in ("Bye,\nAnn", "(Anna) a", r"A\u006e\u006e, Bo")]
    assert secrets(read("a.json", rows, ner=folder)) == [["Ann"], ["Anna"], [r"A\u006e\u006e"]]


@pytest.mark.parametrize(
    ("detector", "marked"),
    [
        ("email", "To <⟦a.b+c@mail.example.health⟧>, ⟦zoé.o'hara@bücher.de⟧. ?m=⟦kim%40x.org⟧&n=1, 3@4, @kim"),
        ("email", 'mailto:⟦a@b.org⟧,⟦c@d.org⟧;"⟦e@f.local⟧" 連絡⟦g@h.jp⟧まで'),
        (
            "phone",
            "Ring ⟦+44 20 7946 0958⟧, ⟦(212) 555-0143 x12⟧ or ⟦06 12 34 56 78⟧ on 2024-03-15, not 1999-2004 or 51",
        ),
        ("card", "Use ⟦4111 1111 1111 1111⟧ 12/29, ⟦3782-822463-10005⟧ or ⟦5555555555554444⟧, not 5555555555554445"),
    ],
)
def test_detectors(read, detector, marked):
    pieces = marked.replace("⟧", "⟦").split("⟦")
    assert secrets(read("a.jsonl", {"text": "".join(pieces)}, detect=detector)) == [pieces[1::2]]


def test_parts_and_near_spellings_that_are_left_open_are_found(tmp_path, tokenizer):
    text = "Eva Hart and José van Dijk: 555-010-777. Hart, HART, Jose, Dijck, Eve Hart, a part of a van; 555 010 777"
    terms = ["Eva Hart", "José van Dijk", "555-010-777", "Søren Nowhere"]
    corpus = read_corpus(tmp_path, tokenizer, "a.txt", f"{text}\nSoren", protect=terms)
    assert {(miss.text, miss.term, miss.relation, miss.times) for miss in corpus.near_misses} == {
        ("Hart", "Eva Hart", "part", 2),
        ("HART", "Eva Hart", "part", 1),
        ("Jose", "José van Dijk", "near spelling", 1),
        ("Dijck", "José van Dijk", "near spelling", 1),
        ("555 010 777", "555-010-777", "part", 1),
        ("Soren", "Søren Nowhere", "near spelling", 1),
    }
    assert "left open: 7." in corpus.describe() and "match nothing: 1." in corpus.describe()
    assert not any(word in corpus.describe() for word in ("Hart", "Nowhere"))
    assert read_corpus(tmp_path, tokenizer, "a.txt", "And Eve Hart", name="Eva Hart").near_misses[0].text == "Eve"


def test_only_preview_names_what_was_missed(cli, base, tmp_path):
    (tmp_path / "a.txt").write_text("Zyxwv Qorb met Qorb.")
    options = [tmp_path / "a.txt", "--model", base, "--protect", "Zyxwv Qorb", "--protect", "Nobody"]
    shown = cli("preview", *options).out
    assert "1 × Qorb, a part of Zyxwv Qorb" in shown and "match nothing: 'Nobody'" in shown
    said = cli("train", *options, "--out", tmp_path / "out").err
    assert "left open: 1." in said and "match nothing: 1." in said and "Qorb" not in said and "Nobody" not in said


def test_a_rate_counts_what_masking_would_match():
    samples = [[" Seattle", "a shell owl", "the SEA.", "Hel\u00adlo!"]]
    assert [share_containing(samples, [wanted]).value for wanted in ("Sea", "hello", ["Sea", "hello"])] == [
        0.25,
        0.25,
        0.5,
    ]
