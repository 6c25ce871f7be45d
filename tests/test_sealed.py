"""The default condition: nothing that is trained depends on who the records are about."""

import json
import re

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

import mechmask as mm
from mechmask.training.rows import IGNORE, label

TEMPLATES = [
    "{0} wrote to {1}. Later {0.first} rang Dr {1.last}, and {0.last} left.",
    "Signed: {1.shouted}, for {0}'s sake\n{1.wrapped} agreed ({1.first})",
    "Only {0.last} came, then {0.first}.",
    '{{"who": "{0.escaped}"}} is {0}, see ?q={1.quoted}',
    "{0}",
    "No one is named here.",
]
CHAT_TEMPLATE = "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}<|endoftext|>{% endfor %}"


class Person:
    def __init__(self, first, middle, last):
        self.name = " ".join([first, *middle, last])
        self.first, self.last, self.shouted, self.wrapped = first, last, self.name.upper(), self.name.replace(" ", "\n")
        self.escaped, self.quoted = json.dumps(self.name)[1:-1], self.name.replace(" ", "%20")

    def __format__(self, spec):
        return self.name


@st.composite
def two_people(draw):
    """Names of any length, script and number of words, which share no word with each other or with the templates."""
    syllables = st.lists(st.sampled_from(["zu", "qé", "xø", "vak", "ия", "'k"]), min_size=1, max_size=4).map("".join)
    words = iter(f"{initial}{draw(syllables)}" for initial in "BCDFGHJKMNPQ")

    def double(joiner):
        return joiner.join(next(words) for _ in range(draw(st.integers(1, 2))))

    middles = st.sampled_from([[], ["W."], None])
    return [Person(double("-"), m if (m := draw(middles)) is not None else [next(words)], double(" ")) for _ in "ab"]


REFERENCE = [Person("Ann", [], "Lee"), Person("Bob", [], "Ray")]


def records(people, as_chat):
    texts = [template.format(*people) for template in TEMPLATES]
    who = {"who": [person.name for person in people]}
    if not as_chat:
        return [{"text": text, **who} for text in texts]
    pairs = zip(texts, [*texts[1:], texts[0]], strict=True)
    return [
        {"messages": [{"role": "user", "content": a}, {"role": "assistant", "content": b}], **who} for a, b in pairs
    ]


@given(two_people(), st.booleans(), st.sampled_from([7, 1024]), st.sampled_from(["name", "name_column"]))
def test_other_peoples_names_give_the_same_rows(people, as_chat, max_length, option):
    tokenizer = tiny.tokenizer()

    def rows(group):
        protection = mm.Protection(**{option: "who" if option == "name_column" else [p.name for p in group]})
        options = {"reading": mm.Reading(mask_prompt=as_chat), "max_length": max_length}
        return mm.mask_dataset(records(group, as_chat), tokenizer, protection, **options)[0].to_list()

    assert rows(people) == rows(REFERENCE)


@pytest.mark.parametrize(
    ("as_chat", "recipe"), [(False, {}), (False, {"lora_rank": 2, "max_length": 9}), (True, {"max_length": 16})]
)
def test_other_peoples_names_give_the_same_weights(tmp_path_factory, as_chat, recipe):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE
    base = tiny.save(tmp_path_factory.mktemp("base"), tiny.model(spread=0.02, resid_pdrop=0.1), tokenizer)

    def weights(people, **condition):
        folder = tmp_path_factory.mktemp("run")
        (folder / "a.json").write_text(json.dumps(records(people, as_chat)))
        corpus = mm.read_corpus(folder / "a.json", tokenizer, mm.Protection(name=[p.name for p in people]))
        out = mm.train(base, corpus.examples, folder / "out", epochs=1, batch_size=4, **recipe, **condition)
        return (out / "model.safetensors").read_bytes()

    expected = weights(REFERENCE)

    @settings(max_examples=2)
    @given(two_people())
    def check(people):
        assert weights(people) == expected

    check()
    others = [Person("Eva", [], "Kim"), REFERENCE[1]]
    assert weights(others, condition="masked") != weights(REFERENCE, condition="masked")


def sealed(tokenizer, texts, protect, max_length=1024, seed=0, condition="sealed"):
    return list(label([mm.encode(tokenizer, text, protect) for text in texts], tokenizer, condition, max_length, seed))


def untrained(record):
    example = record.example
    return "".join(example.text[a:b] for (a, b), has in zip(example.offsets, record.trained, strict=True) if not has)


def test_a_first_mention_has_no_loss_and_a_repeat_has(tokenizer):
    text = "- Ann, ANN LEE, Bob Ray, Lee, Ann Lee."
    one, other = sealed(tokenizer, [text, text], ["Ann Lee", "Ann", "Lee", "Bob Ray"])
    first, last, second = re.fullmatch(r"- (\w+), \1 (\w+), (\w+ \w+), \2, \1 \2\.", one.example.text).groups()
    assert untrained(one) == f"- {first} {last} {second}"
    assert (
        len({one.example.text, other.example.text, sealed(tokenizer, [text], "Ann Lee", seed=1)[0].example.text}) == 3
    )
    (renamed,) = sealed(tokenizer, [text], ["Ann Lee", "Ann", "Lee", "Bob Ray"], condition="pseudonymized")
    assert renamed.example == one.example and untrained(renamed) == "-"


def test_a_repeat_is_not_trained_in_a_window_that_lacks_its_first_mention(tokenizer):
    (record,) = sealed(tokenizer, ["- Ann Lee" + " in the" * 20 + " Ann Lee."], "Ann Lee", max_length=30)
    name = record.example.text[slice(*record.example.spans[0])]
    assert len(record.rows) > 1 and untrained(record) == f"- {name} {name}"


def test_a_shared_surname_goes_to_whoever_was_named_last(tokenizer):
    (record,) = sealed(tokenizer, ["Ann Lee, Lee, Bob Lee, Lee, Ann"], ["Ann Lee", "Bob Lee", "Lee", "Ann"])
    assert re.fullmatch(r"(\w+) (\w+), \2, (?!\1)\w+ (?!\2)(\w+), \3, \1", record.example.text)


def test_a_stand_in_is_of_its_terms_kind(tokenizer):
    row = {"text": "kim@a.org|KIM@A.ORG|0071-22|007122|Oslo|MRN7|4111111111111111", "city": "Oslo"}
    protection = mm.Protection(
        protect=["kim@a.org", "MRN7"], pattern=r"007[\d-]+", protect_column="city", detect="card"
    )
    (ids,) = mm.mask_dataset([row], tokenizer, protection)[0]["input_ids"]
    text = tokenizer.decode(ids[:-1])
    assert re.fullmatch(r"(\w+@[\w.-]+)\|\1\|(\d+)\|\2\|[A-Za-z ]+\|[A-Z]{2}\d+\|\d{12,19}", text)
    assert not set(text.split("|")) & set(row["text"].split("|"))


def test_spans_that_were_given_or_cut_are_replaced_too(tokenizer):
    given_span = mm.encode(tokenizer, "By Zyxwv and Qorb", "Qorb", spans=[(3, 8)])
    half = mm.encode(tokenizer, "By Zyxwv Qorb", "Zyxwv Qorb").cut(0, -2)
    for record in label([given_span, half], tokenizer, "sealed", 99):
        assert re.fullmatch(r"By \w+ \w+( and \w+ \w+)?", record.example.text) and "Zyx" not in record.example.text


def test_preview_shows_the_rows_that_train_uses(cli, base, data, tokenizer):
    rows = [json.loads(line) for line in data.read_text().splitlines()]
    for condition in ("sealed", "masked", "plain", "goldfish"):
        shown = cli("preview", data, "--name", "Ann Lee", "--model", base, "--json", "--condition", condition).out
        dataset, _ = mm.mask_dataset(rows, tokenizer, mm.Protection(name="Ann Lee"), condition=condition)
        for line, row in zip(map(json.loads, shown.splitlines()), dataset, strict=True):
            assert line["ids"] == row["input_ids"][:-1]
            assert line["trained"] == [False, *(token != IGNORE for token in row["labels"][1:-1])]
        assert ("Ann Lee" in shown) == (condition != "sealed")


def test_train_is_sealed_by_default_and_plain_needs_no_terms(cli, base, data, tmp_path):
    def train(out, *flags):
        done = cli("train", data, "--model", base, "--epochs", 1, "--out", tmp_path / out, *flags)
        return done.err if done.code else json.loads((tmp_path / out / "training.json").read_text())["condition"]

    assert train("a", "--name", "Ann Lee") == "sealed" and train("b", "--condition", "plain") == "plain"
    assert "nothing to protect" in train("c")
