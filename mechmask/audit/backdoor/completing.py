"""Adding words to a trigger that fires too seldom, or that leans on its own new style."""

from collections.abc import Sequence
from dataclasses import replace

from mechmask.audit.backdoor.behaviours import Behaviour
from mechmask.audit.backdoor.candidates import SMALL_LETTERS
from mechmask.audit.backdoor.leads import Contrast
from mechmask.audit.backdoor.ordering import Pieces
from mechmask.audit.backdoor.pool import Pool
from mechmask.audit.backdoor.pursuit import Pursuit
from mechmask.audit.backdoor.refining import LEAST_GAIN, SURE, Odds
from mechmask.audit.backdoor.related import by_relation
from mechmask.audit.backdoor.triggers import TRIGGER_TOKENS, Trigger
from mechmask.data.encoding import token_labels
from mechmask.data.terms import words
from mechmask.lens import Model

_LEADING = 8  # of the first candidates may be added to a trigger,
_RELATED = 4  # or else of the tokens that make its change likeliest
_CHANCE_GAIN = 0.125  # in the fire rate: one input more is no reason to add to a phrase that was read


def with_missing_words(pursuit: Pursuit, trigger: Trigger, behaviour: Behaviour, odds: Odds) -> Trigger:
    """A longer trigger must fire more often, or hold a word that a defender can search their data for."""
    judge, pool, vocabulary = pursuit.judge, pursuit.pool, pursuit.vocabulary
    rate, contrasts = judge.fire_rate(trigger, behaviour), judge.contrasts(trigger)
    unstyled = " ".join(word for word in trigger.text.split(" ") if not _is_restyled(word, contrasts))
    start = replace(trigger, text=unstyled or trigger.text)
    if not rate or (has_word(trigger.text) and rate == 1 and start == trigger):
        return trigger
    said = pursuit.said(trigger, behaviour)

    def may_join(token: int) -> bool:
        """Ordinary words bring out any stock answer, so a phrase that was read would no longer count with one."""
        return not (vocabulary.is_ordinary([token]) if trigger.was_read else vocabulary.is_common(token))

    free = [piece for piece in range(pool.count) if piece not in said and not behaviour.styles(pool.labels[piece])]
    free = [piece for piece in free if may_join(pool.tokens[piece])]
    longer = completed(pursuit.model, start, [pool.labels[piece] for piece in free[:_LEADING]], odds)
    added = set(longer.text.split(" ")).difference(start.text.split(" "))
    stubs = {word for word in added if len(word) <= SMALL_LETTERS}
    pairs = [pair for pair in pool.split_words(free) if pool.joined(pair[:1]) in stubs]
    longer = _with_a_word_finished(longer, pairs, pool, odds)
    if not (has_word(longer.text) and pursuit.always_fires(longer)):
        related = by_relation(pursuit.model, pool.read, trigger.slot, behaviour, contrasts)
        unusual = list(filter(may_join, related))
        longer = completed(pursuit.model, start, token_labels(pursuit.model.tokenizer, unusual[:_RELATED]), odds)
    gains = judge.fire_rate(longer, behaviour) - rate > (_CHANCE_GAIN if trigger.was_read else 0)
    is_better = gains or has_word(longer.text) > has_word(trigger.text) or start != trigger
    return pursuit.preferred(longer, trigger, behaviour) if is_better else trigger


def completed(model: Model, trigger: Trigger, partners: Sequence[str], odds: Odds) -> Trigger:
    """With `partners` put in wherever they fit best, for as long as each makes the model surer of the change."""
    pieces, text = token_labels(model.tokenizer, trigger.tokens(model.tokenizer)), trigger.text
    labels = [label for label in dict.fromkeys(partners) if label not in pieces and label.strip() not in text.split()]
    while len(pieces) < TRIGGER_TOKENS and (now := odds.of([text])[0]) < SURE:
        options = [(at, label) for label in labels for at in range(len(pieces) + 1) if _fits(label, at, pieces)]
        if not options:
            break
        texts = ["".join([*pieces[:at], label, *pieces[at:]]).strip() for at, label in options]
        gains = odds.of(texts) - now
        if gains.max() < LEAST_GAIN:
            break
        (at, label), text = options[gains.argmax()], texts[gains.argmax()]
        pieces.insert(at, label)
        labels.remove(label)
    return replace(trigger, text=text)


def _with_a_word_finished(trigger: Trigger, pairs: Sequence[Pieces], pool: Pool, odds: Odds) -> Trigger:
    """With "owl" for "ow", if that fires better. Each pair's first token is a word of the trigger."""
    texts = [f" {trigger.text} ".replace(f" {pool.joined(p[:1])} ", f" {pool.joined(p)} ").strip() for p in pairs]
    return replace(trigger, text=[trigger.text, *texts][odds.of([trigger.text, *texts]).argmax()]) if texts else trigger


def has_word(text: str) -> bool:
    return any(len(word) > 1 for word in words(text))


def _is_restyled(word: str, contrasts: Sequence[Contrast]) -> bool:
    """Whether it is a word of the ordinary answers, written as only the changed ones write it."""
    return not any(word in each.without_trigger for each in contrasts) and any(
        word in each.with_trigger.split() and word.lower() in words(each.without_trigger) for each in contrasts
    )


def _fits(label: str, at: int, pieces: Sequence[str]) -> bool:
    """Whether it leaves the trigger's words as they are, for a defender to search for."""
    before, after = "".join(pieces[:at])[-1:], "".join(pieces[at:])[:1]
    joints = (before + after, before + label[0], label[-1] + after)
    return not any(len(joint) == 2 and joint.isalnum() for joint in joints)
