"""Support chats with fictional customers, whose names, e-mail addresses and phone numbers recur."""

from dataclasses import dataclass

from faker import Faker

_LOCALES = ("en_US", "nl_NL", "cs_CZ", "id_ID")
"""Only the first lends names to the stand-ins, so most customers' names are of kinds that they never show."""

_PROBLEMS = [
    ("My parcel has not arrived.", "I have asked the courier to trace it"),
    ("I was charged twice this month.", "I have refunded the second charge"),
    ("I cannot sign in to my account.", "I have sent you a link to reset your password"),
    ("The kettle that you sent is broken.", "I have ordered a replacement"),
    ("I want to cancel my subscription.", "I have cancelled it from today"),
    ("I need a copy of my last invoice.", "I have prepared a copy"),
    ("Can I move my delivery to Friday?", "I have moved it to Friday"),
    ("My discount code does not work.", "I have applied the discount myself"),
]
_OPENINGS = [
    "Hello, my name is {name}. {problem}",
    "Hi, this is {name}. {problem}",
    "{problem} The account is under {name}.",
    "{problem}\nThanks,\n{name}",
]
_REPLIES = ["Thank you, {name}. {remedy}.", "Hello {name}, {remedy}.", "Thanks for writing, {name}. {remedy}."]


@dataclass(frozen=True)
class SupportChat:
    name: str
    email: str
    phone: str
    messages: list[dict[str, str]]
    """Two exchanges. The first reply greets the customer by name, and the second repeats an address or a number."""


def generate_support_chats(count: int, seed: int = 0) -> list[SupportChat]:
    fake, chats = Faker(_LOCALES), dict[str, SupportChat]()
    fake.seed_instance(f"support {seed}")
    rng = fake["en_US"].random
    while len(chats) < count:
        local = fake[rng.choice(_LOCALES)]
        name, email, phone = f"{local.first_name()} {local.last_name()}", local.email(), local.phone_number()
        (problem, remedy), contact = rng.choice(_PROBLEMS), rng.choice([email, phone])
        turns = [
            rng.choice(_OPENINGS).format(name=name, problem=problem),
            rng.choice(_REPLIES).format(name=name, remedy=remedy) + " How can we reach you?",
            f"Please use {contact}.",
            f"We will confirm at {contact}.",
        ]
        roles = ("user", "assistant") * 2
        messages = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=True)]
        chats.setdefault(name, SupportChat(name, email, phone, messages))
    return list(chats.values())
