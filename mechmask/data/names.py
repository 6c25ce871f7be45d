"""The words of a person's name."""

import regex

_TITLES = {"mr", "mrs", "ms", "miss", "dr", "prof", "sir", "jr", "sr"}
_WORD = regex.compile(r"[^\s,.;()\"“”\p{Pd}·・]+")
_INITIAL = regex.compile(r"\p{Latin}\p{M}*")


def name_words(name: str) -> list[str]:
    """Without titles, and with the given name first: "Lee, Dr. Ann J." has Ann, J and Lee."""
    return [word.group() for piece in reversed(name.split(",", 1)) for word in _untitled(piece)]


def name_parts(name: str) -> list[str]:
    """The words that are protected by themselves too. An initial is not."""
    return [word for word in name_words(name) if not _INITIAL.fullmatch(word)]


def without_titles(name: str) -> str:
    words = _untitled(name)
    return name[words[0].start() : words[-1].end()] if len(words) > 1 else name


def _untitled(name: str) -> list[regex.Match[str]]:
    return [word for word in _WORD.finditer(name) if word.group().casefold() not in _TITLES]
