import html
import json
import quopri
import re
import unicodedata
from functools import cache
from urllib.parse import quote, quote_plus

import pytest
import tiny
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import mechmask as mm
from mechmask.data.encoding import _masked

real_tokenizer = cache(AutoTokenizer.from_pretrained)

CASES = [
    (["O'Neil-Ray"], "Ms ⟦O’Neil–Ray⟧ and ⟦o`neil‑ray⟧."),
    (["Ann Lee"], "⟦Ann\u00a0Lee⟧, ⟦Ann\tLee⟧, ⟦Ann\r\n  Lee⟧, #⟦AnnLee⟧, ⟦Ann\u200bLee⟧, not Ann Leeds"),
    (["Ann"], "_⟦Ann⟧_ ⟦Ann⟧1990 ⟦Ａｎｎ⟧ ⟦A\u00adnn⟧ ⟦Ann⟧™, not an n, Joann or Ann\u00adual"),
    (["Strauß"], "⟦STRAUSS⟧ and ⟦strauß⟧"),
    (["Yılmaz", "İpek"], "⟦YILMAZ⟧ met ⟦ipek⟧"),
    (["Zoe"], "Zoe\u0301 is not ⟦Zoe⟧"),
    (["Việt"], "⟦Vie\u0302\u0323t⟧ Nam"),
    (["김철수"], "어제 ⟦김철수⟧는 왔다"),
    (["田中 太郎", "Ann"], "⟦田中太郎⟧と⟦Ann⟧さん"),
    (["Griffin"], "⟦Griﬃn⟧ left"),
    (["123"], "41235 is not ⟦123⟧"),
    (["J. R. Smith"], "by ⟦J.R. Smith⟧"),
    (["\ufeffAnn"], "\ufeff⟦Ann⟧ left"),
    (["Ann"], "\x1b[32m⟦Ann⟧\x1b[0m\\n⟦Ann⟧"),
    (["aa"], "⟦aa⟧ aaa"),
    (["Bo"], "⟦Bo⟧ saw ⟦Bo⟧'s Boat.\n(⟦BO⟧) 🎉🎉 ⟦bo⟧"),
    ([" Šćepan "], "Ask ⟦Šćepan⟧ or ⟦S\u030cc\u0301epan⟧"),
    (["佐藤"], "今日⟦佐藤⟧さんに会う"),
    (["~go~", "x*y?"], "⟦~go~⟧Say ⟦x*y?⟧, not xxy"),
    (["Rosa Vale", "Vale Clinic"], "The ⟦Rosa Vale Clinic⟧ shut"),
    (["Ann Lee"], "⟦AnnLee⟧Notes, PDF⟦AnnLee⟧, my⟦AnnLee⟧, ⟦ann_lee⟧, ?q=⟦Ann+Lee⟧, ⟦Ann%20Lee⟧, ⟦Ann&nbsp;Lee⟧"),
    (["Zoé O'Hara"], r"⟦Zo\u00e9\nO\'Hara⟧, ⟦Zo&eacute; O&amp;#39;Hara⟧, ⟦Zo\xc3\xa9 O''Hara⟧, ⟦Zo=E9 O=27Hara⟧"),
    (["𠮷田"], r"to ⟦\ud842\udfb7\u7530⟧ and \ud842"),
]


def check(tokenizer, protect, marked):
    text, spans = "", []
    for index, piece in enumerate(re.split("[⟦⟧]", marked)):
        spans += [(len(text), len(text) + len(piece))] * (index % 2)
        text += piece
    example = mm.encode(tokenizer, text, protect=protect)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    assert example.ids == encoded.input_ids
    assert example.protected == [any(a < end and b > start for start, end in spans) for a, b in encoded.offset_mapping]
    assert example.spans == spans


@pytest.mark.parametrize("name", tiny.REAL_MODELS)
def test_spellings(name):
    for protect, marked in CASES:
        check(real_tokenizer(name), protect, marked)


@given(st.text("ab .\n", max_size=30), st.text("ab", min_size=1, max_size=3))
def test_simple_words_match_as_a_regular_expression_would(text, term):
    assert mm.Terms(term).spans(text.upper()) == [m.span() for m in re.finditer(rf"\b{term}\b", text)]


@given(
    st.lists(
        st.text(st.characters(categories=["Lu", "Ll"], max_codepoint=0x4FF), min_size=1, max_size=5),
        min_size=1,
        max_size=3,
    ),
    st.sampled_from(["NFC", "NFD", "NFKC", "NFKD"]),
    st.sampled_from([str.upper, str.lower, str.title]),
    st.sampled_from([" ", "\n", " \t ", "\u3000"]),
    st.text(st.characters(exclude_categories=["Cs"]), max_size=6),
)
def test_no_spelling_of_a_term_survives_in_the_trained_tokens(tokenizer, parts, form, case, gap, before):
    spelled = unicodedata.normalize(form, case(gap.join(parts)))
    example = mm.encode(tokenizer, f"{before} ({spelled})", protect=" ".join(parts))
    start = len(before) + 2
    inside = [
        flag
        for flag, (a, b) in zip(example.protected, example.offsets, strict=True)
        if start <= a < b <= start + len(spelled)
    ]
    assert inside and all(inside)


ESCAPES = [
    lambda text: json.dumps(text)[1:-1],
    lambda text: html.escape(text).encode("ascii", "xmlcharrefreplace").decode(),
    quote,
    lambda text: quopri.encodestring(text.encode()).decode(),
]


@given(
    st.from_regex(r"[A-Zé田][a-zñ'\"&@]{0,4}[a-zž] [A-Z][a-zø]{1,4}", fullmatch=True),
    st.lists(st.sampled_from(ESCAPES), max_size=2),
    st.sampled_from([str, quote_plus]),
)
def test_a_term_is_found_whole_under_layers_of_escapes(term, layers, innermost):
    spelled = innermost(term)
    for escape in layers:
        spelled = escape(spelled)
    assert mm.Terms(term).spans(f"%41 &lt; {spelled} \\n") == [(9, 9 + len(spelled))]


def test_a_tokenizer_that_trims_offsets_still_masks_the_inner_spaces():
    trimming = tiny.tokenizer()
    trimming.backend_tokenizer.post_processor = tokenizers.processors.ByteLevel(trim_offsets=True)
    example = mm.encode(trimming, "to Qx   Zv now", protect=["Qx Zv"])
    assert any(a == b for a, b in example.offsets)
    assert trimming.decode([example.ids[i] for i in example.protected_positions]).strip() == "Qx   Zv"


def test_a_token_without_width_on_the_edge_is_masked(tokenizer):
    ids = tokenizer("é!").input_ids
    assert _masked(tokenizer, "é!", ids, [(0, 1), (1, 1), (1, 2)], [(0, 1)]).protected == [True, True, False]


def test_a_character_without_a_token_is_an_error():
    lossy = tiny.tokenizer()
    lossy.backend_tokenizer.normalizer = tokenizers.normalizers.Replace("Q", "")
    with pytest.raises(mm.InputError, match="to no token"):
        mm.encode(lossy, "to Q now", protect=["Q"])


def test_a_tokenizers_own_bos_is_added_and_is_not_protected():
    adding = tiny.tokenizer()
    adding.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    example = mm.encode(adding, "Ann left", protect=["Ann"])
    assert adding("Ann left").input_ids == example.ids
    assert example.ids[0] == 0 and example.protected[:2] == [False, True]


def test_a_lone_string_is_one_term_and_an_empty_one_is_refused(tokenizer):
    assert mm.encode(tokenizer, "a n Ann", protect="Ann").spans == [(4, 7)]
    with pytest.raises(mm.InputError, match="empty"):
        mm.encode(tokenizer, "text", protect=[" "])
