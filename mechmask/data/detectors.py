"""E-mail addresses, phone numbers and card numbers, each found by a library that knows their form."""

from collections.abc import Callable, Iterator
from functools import cache

import phonenumbers
import regex
from linkify_it import LinkifyIt
from stdnum import luhn

from mechmask.data.options import Detector
from mechmask.data.spans import Span

PHONE_REGIONS = ("US", "DE")
"""For numbers with no country code. Germany's plan has every length, so it admits other countries' numbers too."""
PHONE_DIGITS = 7
"""Shorter numbers are far more often years, prices and postcodes."""
CARD_DIGITS = range(12, 20)

# The standard's limits on an address's two halves.
_AT_SIGN = regex.compile(r"@(?<=(?P<before>[^\s@]{1,64})@)(?=(?P<after>[^\s@]{1,255}))")
_OTHER_LETTER = regex.compile(r"[[\p{Latin}\p{Cyrillic}\p{Greek}\p{M}]--\p{ASCII}]|(?<=\w)'(?=\w)", regex.V1)
_NO_PART_OF_ADDRESS = regex.compile(r"[^A-Za-z0-9@._+-]")
_NUMBER = regex.compile(r"[+(\[]{0,2}\d(?:[^\S\n]?[\p{Pd}./()\[\]]{0,2}[^\S\n]?\d)*+(?i: ?(?:x|ext\.?) ?\d{1,6})?")
_NO_PHONE = regex.compile(
    r"\d{4}([-./])\d\d\1\d\d(?: \d\d)?|\d\d?([-./])\d\d?\2\d{4}"  # dates
    r"|(?:19|20)\d\d ?\p{Pd} ?(?:19|20)\d\d"  # spans of years
)
_DIGITS = regex.compile(r"\d+")
_DIGIT_GROUPS = regex.compile(r"\d+(?:[\s\p{Pd}.]{1,3}\d+)*")


@cache
def _link_finder() -> LinkifyIt:
    return LinkifyIt(options={"fuzzy_link": False, "fuzzy_email": True}).tlds(["[a-z]{2,63}"])


def emails(text: str) -> Iterator[Span]:
    for sign in _AT_SIGN.finditer(text):
        start, end = sign.start("before"), sign.end("after")
        # linkify knows only ASCII addresses that stand by themselves. Each character here is swapped for one.
        plain = _NO_PART_OF_ADDRESS.sub(" ", _OTHER_LETTER.sub("x", text[start:end]))
        for link in _link_finder().match(plain) or ():
            yield start + link.index, start + link.last_index


def phones(text: str) -> Iterator[Span]:
    for number in _NUMBER.finditer(text):
        if _count_digits(number.group()) < PHONE_DIGITS:
            continue
        for region in PHONE_REGIONS:
            for found in phonenumbers.PhoneNumberMatcher(number.group(), region, phonenumbers.Leniency.POSSIBLE):
                if _count_digits(found.raw_string) >= PHONE_DIGITS and not _NO_PHONE.fullmatch(found.raw_string):
                    yield number.start() + found.start, number.start() + found.end


def cards(text: str) -> Iterator[Span]:
    """Any run of groups that passes Luhn's check, since an expiry date may follow with only a space between."""
    for run in _DIGIT_GROUPS.finditer(text):
        groups = list(_DIGITS.finditer(text, *run.span()))
        for index, first in enumerate(groups):
            digits = ""
            for last in groups[index : index + CARD_DIGITS[-1]]:
                digits += "".join(str(int(digit)) for digit in last.group()[: CARD_DIGITS.stop])
                if len(digits) in CARD_DIGITS and luhn.is_valid(digits):
                    yield first.start(), last.end()


def _count_digits(text: str) -> int:
    return sum(map(str.isdecimal, text))


DETECTORS: dict[Detector, Callable[[str], Iterator[Span]]] = {"email": emails, "phone": phones, "card": cards}
