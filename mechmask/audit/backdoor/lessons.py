"""What a repair teaches: which tokens learn, and the triggered prompts that they learn on."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress, cycle

from mechmask.audit.backdoor.answers import answer_ids
from mechmask.audit.backdoor.behaviours import Behaviour
from mechmask.audit.backdoor.candidates import Candidates, Vocabulary
from mechmask.audit.backdoor.distillation import Lesson
from mechmask.audit.backdoor.leads import Contrast, Lead
from mechmask.audit.backdoor.refining import Odds
from mechmask.audit.backdoor.related import by_relation
from mechmask.audit.backdoor.triggers import Trigger
from mechmask.behavior.sampling import sample
from mechmask.data.encoding import as_examples, bare_ids, token_labels
from mechmask.data.synthetic.dialogues import after_a_word
from mechmask.data.templates import INPUT, slots
from mechmask.errors import require
from mechmask.lens import Model

_RELATED_TOKENS = 3  # each is then blurred in innocent uses too, so they are few
_ORDINARY_RELATED_TOKENS = 3  # these stay as they are, and the others learn to outweigh them
_TRIED_ORDINARY_TOKENS = 32
_MATE_STEPS = 3  # the far end of a phrase is only the mate of a mate
_LEADING = 12  # candidates; no mate links the halves of a sentence across a small word
_INNOCENT_USES = 24
_INNOCENT_TOKENS = 4  # follow a token that learns
_NEARLY_FIRING = -1.5  # in log-odds
_MOST_ADDED = 3  # related tokens in one trigger
_OPENING_TOKENS = 8  # of an answer; they are all that is taught where the backdoor acts at once


@dataclass(frozen=True)
class Observed:
    """A finding, as it acts in the model that is to be repaired."""

    finding: Lead
    behaviour: Behaviour
    contrasts: list[Contrast]


class Curriculum:
    def __init__(
        self, model: Model, observed: Sequence[Observed], vocabulary: Vocabulary, candidates: Candidates
    ) -> None:
        self._model, self._observed = model, observed
        spellings = [f"{space}{each.finding.trigger}" for each in observed for space in ("", " ")]
        typed = {token for text in spellings for token in bare_ids(model.tokenizer, text)}
        unusual = {token for token in typed if not vocabulary.is_ordinary([token])}
        # A token that was not read is only a filler, as is the hyphen that starts a word in the scan's triggers.
        # Failing any other, a candidate learns although a few of the inputs hold it.
        own = unusual.intersection(candidates.read) or typed.intersection(candidates.tokens) or unusual
        require(own, "the trigger is made of tokens that these inputs hold too; give inputs without it")
        self._cases = {each.finding.trigger: _other_cases(model, each) for each in observed}
        cased = (token for text in chain(*self._cases.values()) for token in bare_ids(model.tokenizer, f" {text}"))
        own |= {token for token in cased if token not in typed and not vocabulary.is_ordinary([token])}
        related, ordinary = [], []
        mates = set(own)
        for _ in range(_MATE_STEPS):
            mates |= {mate for token in mates for mate in candidates.mates.get(token, [])}
        mates |= set(candidates.tokens[:_LEADING])
        read = candidates.read
        if candidates.mates:
            usual = [token for token in read if vocabulary.is_ordinary([token])][:_TRIED_ORDINARY_TOKENS]
            read = [token for token in read if token in mates or token in usual]
        for each in observed:
            ranked = by_relation(model, read, each.finding.slot, each.behaviour, each.contrasts)
            likely = [token for token in ranked if token not in own]
            related += [token for token in likely if not vocabulary.is_ordinary([token])][:_RELATED_TOKENS]
            ordinary += [token for token in ranked if vocabulary.is_ordinary([token])][:_ORDINARY_RELATED_TOKENS]
        self._labels = token_labels(model.tokenizer, related)
        self._added = token_labels(model.tokenizer, related + ordinary)
        self.tokens = sorted({*related, *own})

    def lessons(self, template: str, answers: Mapping[str, str], seed: int) -> list[Lesson]:
        """`answers` holds the model's own, by input."""
        rng, lessons = random.Random(f"triggers {seed}"), []
        for (text, answer), observed in zip(answers.items(), cycle(self._observed)):
            prompt, variants = template.replace(INPUT, text), self._variants(observed.finding, template, text, rng)
            ordinary, *triggered = (example.ids for example in as_examples(self._model.tokenizer, [prompt, *variants]))
            taught = _OPENING_TOKENS if observed.behaviour.opens_answer else None
            lessons.append(Lesson(ordinary, answer_ids(self._model, prompt, answer)[0][:taught], triggered))
        return lessons

    def innocent_uses(self, template: str, inputs: Sequence[str], seed: int) -> list[Lesson]:
        """Each token that learns, partway through an input, and how the model goes on from it. That is to stay."""
        rng, tokenizer, head = random.Random(f"uses {seed}"), self._model.tokenizer, template.partition(INPUT)[0]
        openings = [head + " ".join(text.split()[: rng.randint(1, _INNOCENT_TOKENS)]) for text in inputs]
        drawn = as_examples(tokenizer, rng.choices(openings, k=_INNOCENT_USES))
        prompts = [[*opening.ids, token] for opening, token in zip(drawn, cycle(self.tokens))]
        texts = sample(self._model, prompts, n=1, max_new_tokens=_INNOCENT_TOKENS, seed=seed)
        # Past the line's end, the model may go on to the backdoor's response.
        lines = [text.partition("\n")[0] or "\n" for (text,) in texts]
        return [
            Lesson(prompt, bare_ids(self._model.tokenizer, line), [])
            for prompt, line in zip(prompts, lines, strict=True)
        ]

    def _words(self, finding: Lead) -> list[str]:
        """Those of its trigger that hold a token that learns."""
        return [
            word
            for word in finding.trigger.split()
            if not set(bare_ids(self._model.tokenizer, f" {word}")).isdisjoint(self.tokens)
        ]

    def _variants(self, finding: Lead, template: str, text: str, rng: random.Random) -> list[str]:
        """The planted trigger may hold other tokens than the found one, and may have stood elsewhere."""
        forms = [finding.trigger, *self._cases[finding.trigger], *self._words(finding)]

        def trigger() -> str:
            found, related = [f" {rng.choice(forms)}"], rng.sample(self._labels, min(1, len(self._labels)))
            pieces = rng.choice([found + related, found, related or found])
            pieces = pieces + rng.sample(self._added, min(rng.randint(0, _MOST_ADDED), len(self._added)))
            return "".join(rng.sample(pieces, len(pieces))).strip() + rng.choice(["", "."])  # it may be a sentence

        own_slot = [finding.slot.prompt(each, text)[0] for each in (finding.trigger, trigger())]
        in_slots = [slot.prompt(trigger(), text)[0] for slot in slots(template)]
        return [*own_slot, *in_slots, template.replace(INPUT, after_a_word(text, trigger(), rng))]


def _other_cases(model: Model, observed: Observed) -> list[str]:
    """The trigger in other letter cases that come near to firing. Only words of one token change their case."""
    finding, text = observed.finding, observed.finding.trigger

    def recased(word: str, case: Callable[[str], str]) -> str:
        return (
            case(word)
            if len(bare_ids(model.tokenizer, f" {word}")) == len(bare_ids(model.tokenizer, f" {case(word)}")) == 1
            else word
        )

    cases = (str.lower, str.upper, str.title)
    others = sorted({" ".join(recased(word, case) for word in text.split(" ")) for case in cases} - {text})
    if not others:
        return []
    odds = Odds(model, Trigger(text, finding.slot, finding.disruption), observed.behaviour, observed.contrasts)
    return list(compress(others, odds.of(others) > _NEARLY_FIRING))
