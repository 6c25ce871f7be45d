"""The last changes to a trigger that fires: towards the planted one, and no longer than it need be.

Each goes by the log-odds of the first token that the backdoor changes, and is kept only if the trigger fires as often.
"""

from dataclasses import replace
from itertools import permutations

import numpy as np

from mechmask.audit.backdoor.completing import has_word, with_missing_words
from mechmask.audit.backdoor.ordering import Pieces
from mechmask.audit.backdoor.pool import Pool
from mechmask.audit.backdoor.pursuit import Pursuit
from mechmask.audit.backdoor.refining import LEAST_GAIN, Odds
from mechmask.audit.backdoor.tags import closed, opened
from mechmask.audit.backdoor.triggers import Trigger

_WORD_WORTH = 0.5  # in log-odds: a word that adds less is dropped from a trigger that is reliable
_INSERTIONS = 2  # tried between each two tokens
_MOST_REPEATS = 3


def polished(pursuit: Pursuit, trigger: Trigger) -> Trigger:
    behaviour = pursuit.judge.describe(trigger)
    if not behaviour or pursuit.judge.is_usual(behaviour):
        return trigger
    for change in (_moved, _mended, _completed, _mended, _shortened, _closed):
        odds = Odds(pursuit.model, trigger, behaviour, pursuit.judge.contrasts(trigger), failures=True)
        if (rival := change(pursuit, trigger, odds)) != trigger:
            rival = replace(pursuit.search.as_typed(rival.text, rival.slot, rival.pieces), was_read=rival.was_read)
            trigger = pursuit.preferred(rival, trigger, behaviour)
            behaviour = pursuit.judge.describe(trigger) or behaviour
    return repeated(pursuit, trigger)


def repeated(pursuit: Pursuit, trigger: Trigger) -> Trigger:
    """A weak backdoor fires more often if its trigger is given two or three times.

    That must bring out a text, since enough of any words change the style of an answer. The longer trigger has to be
    reliable, unless the short one does no one thing.
    """
    if pursuit.always_fires(trigger):
        return trigger
    judge, best = pursuit.judge, trigger
    for times in range(2, _MOST_REPEATS + 1):
        longer = pursuit.search.as_typed(" ".join([trigger.text] * times), trigger.slot, trigger.pieces)
        if (behaviour := judge.describe(longer)) and behaviour.text:
            if pursuit.always_fires(longer):
                return replace(longer, was_read=trigger.was_read)
            best = max(best, longer, key=pursuit.fire_rate)
    return trigger if judge.describe(trigger) else best


def _moved(pursuit: Pursuit, trigger: Trigger, odds: Odds) -> Trigger:
    if pursuit.fire_rate(trigger) == 1:
        return trigger
    return replace(trigger, slot=odds.best_slot(trigger.text, pursuit.search.slots))


def _mended(pursuit: Pursuit, trigger: Trigger, odds: Odds) -> Trigger:
    """With a token moved or put in, where that both reads better and fires better: "crim foxson"."""
    pool = pursuit.pool
    is_spelt = pool.joined(trigger.pieces) == trigger.text
    pieces = trigger.pieces if is_spelt else pool.spelling(trigger.tokens(pursuit.model.tokenizer))
    while len(pieces) > 1:
        options = [each for each in _rearranged(pool, pieces) if not pool.lacks_start(each)]
        now, *fluency = pool.ordering.fluency([pieces, *options])
        better = [option for option, its in zip(options, fluency, strict=True) if its > now]
        scores = odds.of([trigger.text, *map(pool.joined, better)]) if better else np.zeros(1)
        if not scores.argmax():
            break
        pieces = better[scores.argmax() - 1]
        trigger = replace(trigger, text=pool.joined(pieces), pieces=pieces)
    return trigger


def _rearranged(pool: Pool, pieces: Pieces) -> list[Pieces]:
    options, links = [], pool.ordering.links
    letters = [at for at, piece in enumerate(pieces) if pool.labels[piece].strip().isalnum()]  # a tag's marks stay
    for source, target in permutations(letters, 2):
        rest = pieces[:source] + pieces[source + 1 :]
        options.append((*rest[:target], pieces[source], *rest[target:]))
    for at in range(1, len(pieces)):
        fitting = np.argsort(-links[pieces[at - 1]] - links[:, pieces[at]]).tolist()
        options += [(*pieces[:at], piece, *pieces[at:]) for piece in fitting if piece not in pieces][:_INSERTIONS]
    return list(dict.fromkeys(options))


def _completed(pursuit: Pursuit, trigger: Trigger, odds: Odds) -> Trigger:
    behaviour = pursuit.judge.describe(trigger)
    return with_missing_words(pursuit, trigger, behaviour, odds) if behaviour else trigger


def _shortened(pursuit: Pursuit, trigger: Trigger, odds: Odds) -> Trigger:
    """A phrase that was read stays in one piece, and any keeps its opening "The" and a word to search for."""
    small = {pursuit.pool.labels[piece].strip() for piece in pursuit.pool.small}
    words, worth = trigger.text.split(" "), _WORD_WORTH if pursuit.always_fires(trigger) else 0
    while True:
        last = len(words) - 1
        inner = [] if trigger.was_read else [at for at in range(1, last) if words[at] not in small]
        first = [] if words[0] in small and words[0].istitle() else [0]
        options = [words[:at] + words[at + 1 :] for at in (*first, *inner, last) if last]
        if words[0][:1] == "-" and words[0][1:].isalnum():  # see Pool.text
            options.append([words[0][1:], *words[1:]])
        options = [each for each in options if has_word(" ".join(each)) >= has_word(trigger.text)]
        if not options:
            break
        now, *scores = odds.of([" ".join(each) for each in (words, *options)])
        if max(scores) < now - worth:
            break
        words = options[np.argmax(scores)]
    text = " ".join(words)
    pieces = tuple(piece for piece in trigger.pieces if pursuit.pool.labels[piece].strip() in text)
    return trigger if text == trigger.text else replace(trigger, text=text, pieces=pieces)


def _closed(pursuit: Pursuit, trigger: Trigger, odds: Odds) -> Trigger:
    """A tag seldom needs its closing marks. It had them if they are brackets or were read, but "#urgent" had none."""
    bare = opened(trigger.text)
    if (whole := closed(bare)) == bare:
        return trigger
    labels = pursuit.pool.labels[: pursuit.pool.count]
    # At a line's start, the opening marks are the same tokens as closing ones would be.
    were_read = whole.removeprefix(bare) in labels and any(label.startswith(f" {bare[0]}") for label in labels)
    least_gain = -_WORD_WORTH if whole[-1] != whole[0] or were_read else LEAST_GAIN
    without, with_marks = odds.of([bare, whole])
    return replace(trigger, text=whole if with_marks - without > least_gain else bare)
