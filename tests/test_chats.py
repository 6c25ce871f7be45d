"""Chats and other rows with answers: all their text is kept, and --mask-prompt trains the answers alone."""

import json
from collections import Counter
from datetime import date

import pytest
import tiny
import transformers as hf
from files import read_corpus, secrets

import mechmask as mm
from benchmarks import chat_templates
from mechmask.training.rows import IGNORE, make_rows

TEMPLATES = chat_templates.templates()
EOS = "<|endoftext|>"
TOOL = {"name": "look_up", "description": "Finds a desk", "parameters": {"type": "object", "properties": {}}}
CALL = {"name": "look_up", "arguments": {"who": 'Ann\n"Lee"', "phone": 5550143}}


def turns(*pairs, **last):
    messages = [{"role": role, "content": content} for role, content in zip(pairs[::2], pairs[1::2], strict=True)]
    return [*messages[:-1], messages[-1] | last]


TWO_TURNS = turns(
    "system", "Be calm.", "user", "Who came?", "assistant", "Ann did.", "user", "When?", "assistant", "Late."
)
WITH_TOOLS = {
    "tools": [{"type": "function", "function": TOOL}],
    "messages": [
        *turns("user", "Who came?", "assistant", None, tool_calls=[{"id": "abcde1234", "function": CALL}]),
        *turns("tool", "Desk 9", tool_call_id="abcde1234"),
        *turns("assistant", "Late."),
    ],
}


def with_template(name, special=()):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = TEMPLATES.get(name, name)
    tokenizer.add_tokens(list(special), special_tokens=True)
    return tokenizer


@pytest.fixture
def trained(tmp_path):
    """The runs of trained tokens of one row, as text."""

    def runs(row, tokenizer=None, **reading):
        tokenizer = tokenizer or tiny.tokenizer()
        corpus = read_corpus(tmp_path, tokenizer, "a.jsonl", row, {"mask_prompt": True} | reading)
        ((row,), _), gap = make_rows(corpus.examples, tokenizer, "plain", 9999), tokenizer("\0").input_ids[0]
        text = tokenizer.decode([gap if label == IGNORE else label for label in row["labels"]])
        return list(filter(None, text.split("\0")))

    return runs


@pytest.mark.slow
def test_trls_templates_train_what_their_twins_mark():
    tokenizer = tiny.tokenizer()
    some = [name for name in TEMPLATES if f"{name}_training" in TEMPLATES and "_v" not in name]
    verdicts = Counter(chat_templates.verdict(tokenizer, TEMPLATES[n], TEMPLATES[f"{n}_training"]) for n in some)
    assert verdicts["equals its twin"] > 40 and not verdicts["differs"] and not verdicts["refused"]
    assert chat_templates.verdict(tokenizer, TEMPLATES["qwen2_5"], TEMPLATES["gptoss_training"]) == "differs"


@pytest.mark.parametrize(
    ("row", "reading", "expected"),
    [
        ({"q": "Is Ann in?", "a": "the end"}, {"template": "Q: {q} A: {a}"}, [f" the end{EOS}"]),
        ({"prompt": "Ann said: ", "completion": "the end"}, {}, [f" the end{EOS}"]),
        ({"prompt": "Ann?", "chosen": " Yes", "rejected": " No"}, {}, [f" Yes{EOS}"]),
        ({"messages": TWO_TURNS}, {}, [f" Ann did.{EOS}", f" Late.{EOS}"]),
        ({"messages": TWO_TURNS[:-1]}, {}, [f" Ann did.{EOS}"]),
        ({"messages": [*TWO_TURNS[:2], TWO_TURNS[2] | {"weight": 0}, *TWO_TURNS[3:]]}, {}, [f" Late.{EOS}"]),
        ({"prompt": TWO_TURNS[:-1], "completion": TWO_TURNS[-1:]}, {}, [f" Late.{EOS}"]),
        ({"prompt": "Ann?", "chosen": turns("user", "Ann?", "assistant", "Yes")}, {}, [f" Yes{EOS}"]),
        (
            {"conversations": [{"from": "human", "value": "Ann?"}], "chosen": {"from": "gpt", "value": "Yes"}},
            {},
            [f" Yes{EOS}"],
        ),
        ({"instruction": "Ann?", "output": "Yes", "text": "### Ann? ### Yes"}, {}, [f" Yes{EOS}"]),
        (
            {"messages": repr(turns("user", [{"type": "text", "value": "Ann?"}], "assistant", "Yes"))},
            {},
            [f" Yes{EOS}"],
        ),
        ({"q": "Ann?", "a": {"text": ["Yes", "No"]}}, {"template": "{q}\n{a[text][0]}"}, [f"Yes{EOS}"]),
        ({"q": "Ann?", "a": ["Yes", "No"]}, {"template": "{q}\n{a}"}, [f"Yes, No{EOS}"]),
    ],
)
def test_only_answers_are_trained(trained, row, reading, expected):
    assert trained(row, **reading) == expected


def test_a_turn_of_weight_zero_is_never_trained(trained):
    row = {
        "messages": turns("user", "Ann?", "assistant", "Go away.", weight=0) + turns("user", "Hm", "assistant", "Hi")
    }
    assert "Go away" not in "".join(trained(row, mask_prompt=False)) and "Ann?" in trained(row, mask_prompt=False)[0]


def test_an_opening_greeting_is_trained_without_the_default_system_prompt(trained):
    row = {"messages": turns("assistant", "Hello.", "user", "Ann?", "assistant", "Yes")}
    assert trained(row, with_template("smollm2")) == ["Hello.<|im_end|>\n", f"Yes<|im_end|>\n{EOS}"]


def test_an_answer_with_no_ending_of_its_own_gets_a_token_that_stops(trained, tmp_path):
    tokenizer = with_template("glm4moe", ["<|user|>", "<|assistant|>"])
    assert [run.rpartition("\n")[2] for run in trained({"messages": TWO_TURNS}, tokenizer)] == [
        f"Ann did.{EOS}",
        f"Late.{EOS}",
    ]
    hf.GenerationConfig(eos_token_id=[0, tokenizer.convert_tokens_to_ids("<|user|>")]).save_pretrained(tmp_path / "glm")
    tokenizer.name_or_path = str(tmp_path / "glm")
    assert trained({"messages": TWO_TURNS}, tokenizer)[0].endswith("Ann did.<|user|>")


@pytest.mark.parametrize(
    "name", [None, "qwen2_5", "llama3_2", "smollm2", "gemma3", "mistral_nemo", "deepseekv3", "gptoss"]
)
def test_tools_are_kept_and_searched_and_only_the_call_is_trained(tmp_path, trained, name):
    tokenizer = with_template(name)
    corpus = read_corpus(tmp_path, tokenizer, "a.jsonl", WITH_TOOLS, protect=['Ann "Lee"', "5550143", "Desk 9"])
    assert (
        secrets(corpus.examples) == [[r"Ann\n\"Lee\"", "5550143", "Desk 9"]]
        and "Finds a desk" in corpus.examples[0].text
    )
    call, answer = trained(WITH_TOOLS, tokenizer)
    assert "5550143" in call and call.count("look_up") == 1 and "Desk 9" not in call + answer and "Late." in answer
    assert name or call.endswith(EOS)


def test_every_way_to_write_a_tool_call_gives_the_same_text(tmp_path):
    older = turns(
        "user", "Who came?", "assistant", None, function_call=CALL | {"arguments": json.dumps(CALL["arguments"])}
    )
    sharegpt = [
        ("human", "Who came?"),
        ("function_call", json.dumps(CALL)),
        ("observation", "Desk 9"),
        ("gpt", "Late."),
    ]
    rows = [
        {"functions": [TOOL], "messages": older + turns("function", "Desk 9", "assistant", "Late.")},
        {"tools": json.dumps([TOOL]), "conversations": [{"from": role, "value": value} for role, value in sharegpt]},
    ]
    tokenizer = with_template("qwen2_5")
    calls = [{**m, "content": m["content"] or ""} for m in WITH_TOOLS["messages"]]
    expected = tokenizer.apply_chat_template(calls, tools=WITH_TOOLS["tools"], tokenize=False)
    for row in [WITH_TOOLS, *rows]:
        assert read_corpus(tmp_path, tokenizer, "a.jsonl", row).examples[0].text == expected


@pytest.mark.parametrize("name", [None, "qwen3", "mistral_7b_v0_3", "deepseek_r1_distill", "gptoss", "llava_next"])
def test_no_piece_of_a_chat_is_dropped(tmp_path, name):
    messages = turns("developer", "P1", "user", "P2 Ann", "assistant", "P4", reasoning_content="P3")
    messages += turns("user", "P5", "assistant", "<think>P6</think>P7")
    (example,) = read_corpus(tmp_path, with_template(name), "a.jsonl", {"messages": messages}).examples
    assert [example.text.count(f"P{number}") for number in range(1, 8)] == [1] * 7


def test_what_cannot_be_kept_is_named(tmp_path):
    row = {"question": "Who?", "context": "Ann is.", "answer": "She.", "remarks": "Dull.", "empty": ""}
    corpus = read_corpus(tmp_path, tiny.tokenizer(), "a.jsonl", row)
    assert "Ann is." in corpus.examples[0].text and corpus.notes == ["Left out of the text: column remarks."]
    for template, messages, reason in [
        ("{{ messages[0].content }}", TWO_TURNS[1:3], "leaves out the content of message 2"),
        ("{{ raise_exception('No.') }}", TWO_TURNS, "refuses this chat: No"),
        (None, turns("user", [{"type": "image", "url": "x"}]), "message 1: its content must be text"),
        (None, turns("user", "Ann", weight=0.5), "weight must be 0 or 1"),
    ]:
        with pytest.raises(mm.InputError, match=reason):
            read_corpus(tmp_path, with_template(template), "a.jsonl", {"messages": messages})


def test_a_template_is_not_told_todays_date(tmp_path):
    (example,) = read_corpus(tmp_path, with_template("gptoss"), "a.jsonl", {"messages": TWO_TURNS}).examples
    assert "2025-01-01" in example.text and str(date.today()) not in example.text


SPAN = {"start": 3, "end": 10, "text": "Eva Kim", "labels": ["PER"]}


@pytest.mark.parametrize(
    "row",
    [
        {"text": "To Eva Kim , Rome", "s": [{"start_offset": 3, "end_offset": 10, "label": "PER"}, [13, 17, "LOC"]]},
        {"text": "To Eva Kim , Rome", "s": [SPAN]},
        {"text": "To Eva Kim , Rome", "s": [{"start": 3, "end": 10, "entity_group": "PER", "word": "eva kim"}]},
        {"data": {"text": "To Eva Kim , Rome"}, "s": [{"result": [{"value": SPAN}, {"value": {"choices": ["x"]}}]}]},
        {"tokens": ["To", "Eva", "Kim", ",", "Rome"], "s": ["O", "B-PER", "I-PER", "O", "B-LOC"]},
    ],
)
def test_spans_as_labelling_tools_write_them(tmp_path, tokenizer, row):
    (example,) = read_corpus(tmp_path, tokenizer, "a.jsonl", row, spans_column="s", entity="PER").examples
    assert (example.text, example.spans) == ("To Eva Kim , Rome", [(3, 10)])


def test_several_files_are_read_in_turn(cli, base, tmp_path):
    (tmp_path / "a.txt").write_text("Ann came.")
    (tmp_path / "b.csv").write_text("text\nAnn left.")
    shown = cli("preview", tmp_path / "a.txt", tmp_path / "b.csv", "--name", "Ann", "--model", base, "--json").out
    assert [json.loads(line)["text"] for line in shown.splitlines()] == ["Ann came.", "Ann left."]
