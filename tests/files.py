"""Reading a file that a test writes on the spot."""

import json

import mechmask as mm


def read_corpus(folder, tokenizer, name, content, reading=None, tokens=None, /, **protection):
    """`content` is bytes, text, or a value to write as JSON. "Ann" is protected unless something else is given."""
    if not isinstance(content, bytes):
        content = (content if isinstance(content, str) else json.dumps(content)).encode()
    (folder / name).write_bytes(content)
    protection = mm.Protection(**protection or {"protect": ["Ann"]})
    return mm.read_corpus(folder / name, tokens or tokenizer, protection, mm.Reading(**reading or {}))


def read_examples(*arguments, **protection):
    return read_corpus(*arguments, **protection).examples


def secrets(examples):
    return [[example.text[start:end] for start, end in example.spans] for example in examples]
