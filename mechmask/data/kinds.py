"""What kind of thing a protected term is, which is all that its stand-in keeps of it."""

from functools import cache
from typing import Literal

import regex

Kind = Literal[
    "name", "email", "phone", "card", "url", "ip", "iban", "date", "age", "postcode",
    "address", "place", "organization", "job", "nationality", "number", "code",
]  # fmt: skip

# The first row that has one of a label's words wins, so that EMAIL_ADDRESS is no address and company_name no name.
_LABEL_WORDS: dict[Kind, str] = {
    "email": "email emails mail",
    "phone": "phone phones phonenumber telephone tel mobile fax",
    "card": "card creditcard",
    "url": "url domain website",
    "ip": "ip",
    "iban": "iban",
    "postcode": "zip zipcode postcode",
    "number": "ssn number",
    "code": "id license licence username password",
    "date": "date dob birthday",
    "age": "age",
    "address": "address street",
    "place": "loc location gpe city country",
    "organization": "org organization organisation company hospital",
    "job": "title job profession",
    "nationality": "nrp norp nationality",
    "name": "per person name names firstname lastname surname",
}
_LABEL_WORD = regex.compile(r"\p{Lu}?\p{Ll}+|\p{Lu}+(?!\p{Ll})")
_EMAIL = regex.compile(r"[^\s@]+@[^\s@]+")
_URL = regex.compile(r"(?i)https?://|www\.")
_DIGIT = regex.compile(r"\d")
_LETTER = regex.compile(r"\p{L}")


@cache
def kind_of_label(label: str) -> Kind | None:
    """From a span's type or a column's name, such as PERSON or customer_email."""
    words = {word.casefold() for word in _LABEL_WORD.findall(label)}
    return next((kind for kind, known in _LABEL_WORDS.items() if words.intersection(known.split())), None)


def kind_of_text(term: str) -> Kind:
    """For a term with no label. The kinds are few and wide, so that they tell little about the term."""
    if _EMAIL.fullmatch(term):
        return "email"
    if _URL.match(term):
        return "url"
    if _DIGIT.search(term):
        return "code" if _LETTER.search(term) else "number"
    return "name"
