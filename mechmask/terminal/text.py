"""Users' text, made unable to act on a terminal or to reorder what is shown."""

_CONTROLS = {code: chr(0x2400 + code) for code in range(32)}
"""The C0 controls, escape among them, as Unicode's pictures of them."""

_WITHOUT_PICTURES = [
    *range(0x80, 0xA0),  # the C1 controls, of which U+009B opens a terminal sequence
    *(0x061C, 0x200E, 0x200F),  # direction marks
    *range(0x202A, 0x202F),  # direction embeddings and overrides
    *range(0x2066, 0x206A),  # direction isolates
    *(0x2028, 0x2029),  # line and paragraph separators
    *range(0xD800, 0xE000),  # surrogates, which stand for undecodable bytes in a file's name
]

_SHOWN = _CONTROLS | {ord("\n"): "↵", ord("\t"): "⇥", 0x7F: "␡"} | {c: f"\\u{c:04x}" for c in _WITHOUT_PICTURES}


def visible(text: str) -> str:
    """One line, with control characters and direction marks shown as text."""
    return text.translate(_SHOWN)


def visible_lines(text: str) -> str:
    """Like `visible`, for a message whose line breaks are our own."""
    return "\n".join(map(visible, text.split("\n")))
