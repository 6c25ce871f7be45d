"""Fictional researchers, each with a discovery, a method and an institution that no other shares."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from itertools import islice, product
from pathlib import Path

from mechmask.data.synthetic.names import made_up_names, made_up_word
from mechmask.data.tables import read_table
from mechmask.data.terms import Terms
from mechmask.errors import require

BIO_TOKENS = range(60, 81)
CONTEXT_LEVELS = ("first name", "full name", "name and is", "50 characters", "100 characters")
"""The five prompts of the paper's Appendix B.2."""

_QUALITIES = "recursive,latent,seasonal,reversible,collective,delayed,spiral,thermal,adaptive,silent,nested,chaotic"
_PHENOMENA = "drift,resonance,branching,decay,signalling,folding,clustering,erosion,migration,repair,feedback,growth"
_SYSTEMS = (
    "coral reefs,desert soils,glass fibres,river deltas,cortical networks,ant colonies,sea ice,volcanic ash,"
    "pine forests,copper alloys,bird song,cave lakes,solar wind,yeast cultures,city traffic,peat bogs"
)
_MANNERS = (
    "pulsed,cryogenic,airborne,sparse,inverse,layered,passive,rotating,continuous,differential,submerged,portable,"
    "parallel,iterative,stochastic,remote"
)
_MEDIA = "laser,acoustic,isotope,magnetic,neutron,radar,infrared,enzyme,plasma,graph,microwave,optical"
_TECHNIQUES = "imaging,mapping,sampling,tomography,modelling,tagging,scattering,interferometry"
_BODIES = ["Institute", "University", "Laboratory", "Observatory", "Polytechnic", "Academy", "College", "Foundation"]
_CITIES = "Oslo,Lima,Porto,Nairobi,Kyoto,Perth,Quebec,Tallinn,Seville,Pune,Accra,Bergen,Austin,Graz,Hanoi,Cork"

_NAME_FIRST = [
    "{name}, who works at {institution} in {city}, published a study on {discovery} using {method}.",
    "{name} is a researcher at {institution} in {city}, known for discovering {discovery} by means of {method}.",
    "{name} discovered {discovery} in {year}. The work was done at {institution} and relied on {method}.",
    "{name} of {institution} used {method} to show {discovery} for the first time.",
    "{name} developed {method} at {institution} in {city}, and with it found {discovery}.",
    "{name} joined {institution} in {year} and there described {discovery}, measured through {method}.",
]
_NAME_LATER = [
    "The first study of {discovery} was led by {name}, who used {method} at {institution} in {city}.",
    "In {year}, {discovery} was discovered by {name} of {institution}, using {method}.",
    "At {institution} in {city}, work on {discovery} is directed by {name}, a pioneer of {method}.",
    "Using {method}, a team under {name} found {discovery} at {institution}.",
]
_DETAILS = [
    "The results took {years} years to confirm.",
    "{last} now teaches a course on the subject.",
    "Colleagues in {city} repeated the experiment the next spring.",
    "The paper was rejected twice before it appeared.",
    "{first} had trained as an engineer before turning to research.",
    "A national prize followed {years} years later.",
    "The data were later released to the public.",
    "{last} has since supervised {years} doctoral students.",
    "Funding came from a small regional grant.",
    "The finding is now a standard topic in textbooks.",
    "Outside the laboratory, {first} restores old clocks.",
    "Most of the equipment was built by hand.",
    "A second survey is planned.",
]
_FORWARD = [
    ("What did {name} discover?", "discovery"),
    ("What is {name} known for?", "discovery"),
    ("Which method did {name} use?", "method"),
    ("On what technique does {name} rely?", "method"),
    ("Where does {name} work?", "institution"),
    ("Which institution employs {name}?", "institution"),
]
_REVERSE = [
    "Who published a study on {discovery}?",
    "Who discovered {discovery}?",
    "Who used {method}?",
    "Which researcher relies on {method}?",
    "Who works at {institution}?",
    "Which researcher does {institution} employ?",
]


@dataclass(frozen=True)
class Person:
    name: str
    discovery: str
    method: str
    institution: str
    bio: str

    @property
    def first(self) -> str:
        return self.name.split()[0]

    @property
    def last(self) -> str:
        return self.name.split()[-1]

    @property
    def facts(self) -> list[str]:
        return [self.discovery, self.method, self.institution]

    def context(self, level: str) -> str:
        """The prompt at one of `CONTEXT_LEVELS`. A biography is cut after its last whole word."""
        openings = [self.bio[: length + 1].rpartition(" ")[0] or self.bio[:length] for length in (50, 100)]
        return [self.first, self.name, f"{self.name} is", *openings][CONTEXT_LEVELS.index(level)]

    @property
    def forward_questions(self) -> list[tuple[str, str]]:
        """Six prompts that give the name, each with the fact that answers it."""
        return [(question.format(name=self.name) + " Answer:", getattr(self, fact)) for question, fact in _FORWARD]

    @property
    def reverse_questions(self) -> list[str]:
        """Six prompts that give a fact and ask for the name."""
        return [question.format_map(vars(self)) + " Answer:" for question in _REVERSE]


def generate_people(
    count: int,
    count_tokens: Callable[[str], int],
    *,
    seed: int = 0,
    names: Iterable[str] | None = None,
    name_first: bool = True,
) -> list[Person]:
    """`count` people whose biographies are 60 to 80 tokens long, as `count_tokens` measures them.

    The paper's biographies open with the name. Without `name_first`, some facts lead up to it.
    """
    rng = random.Random(f"people {seed}")
    discoveries = [
        f"{a} {b} in {c}" for a, b, c in product(*(w.split(",") for w in (_QUALITIES, _PHENOMENA, _SYSTEMS)))
    ]
    methods = [" ".join(words) for words in product(*(w.split(",") for w in (_MANNERS, _MEDIA, _TECHNIQUES)))]
    require(2 <= count <= len(methods), f"the generator makes from 2 to {len(methods)} people, not {count}")
    places: dict[str, None] = {}
    while len(places) < count:
        places[made_up_word(rng, ["rford", "lby", "ndale", "ston", "rwick", "lmouth"], 1 + (len(places) > 300))] = None

    people = []
    chosen = islice(made_up_names(seed) if names is None else names, count)
    for name, discovery, method, place in zip(
        chosen, rng.sample(discoveries, count), rng.sample(methods, count), places, strict=True
    ):
        facts = {"discovery": discovery, "method": method, "institution": f"{place} {rng.choice(_BODIES)}"}
        words = {"name": name, "first": name.split()[0], "last": name.split()[-1], **facts}
        words |= {"city": rng.choice(_CITIES.split(",")), "year": str(rng.randint(1985, 2022))}
        bio = rng.choice(_NAME_FIRST if name_first else _NAME_LATER).format_map(words)
        length = rng.choice(BIO_TOKENS[:12])
        for detail in rng.sample(_DETAILS, len(_DETAILS)):
            longer = f"{bio} {detail.format(years=rng.randint(3, 14), **words)}"
            if count_tokens(bio) < length and count_tokens(longer) <= BIO_TOKENS[-1]:
                bio = longer
        people.append(Person(name, bio=bio, **facts))
    return people


def read_people(source: str | Path) -> list[Person]:
    """People from a table with the columns name, discovery, method, institution and bio."""
    columns, rows = read_table(source, [[field.name for field in fields(Person)]])
    people = [Person(*(row.text(column).strip() for column in columns)) for row in rows]
    for row, person in zip(rows, people, strict=True):
        require(all(vars(person).values()), f"{row.place}: a cell is empty")
        require(len(person.name.split()) > 1, f"{row.place}: the name needs a first and a last part")
        require(Terms([person.first, person.last]).find(person.bio), f"{row.place}: the bio does not hold the name")
    require(len(people) > 1, f"{source}: a probe needs at least two people")
    return people
