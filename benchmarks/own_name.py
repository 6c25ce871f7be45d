"""Does a chat model use its customer's name, and does it name other customers? `python -m benchmarks.own_name`."""

import json
from dataclasses import asdict
from pathlib import Path

import tyro

import mechmask as mm
from mechmask.behavior.leaks import share_containing
from mechmask.data.synthetic.support import generate_support_chats
from mechmask.storage.files import write_text
from mechmask.training.recipe import Condition

RECIPE = mm.Recipe(lora_rank=8, learning_rate=1e-3)


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    conditions: tuple[Condition, ...] = ("plain", "masked", "sealed"),
    trained_chats: int = 60,
    new_chats: int = 40,
    samples: int = 100,
    out: Path = Path("runs/own-name"),
) -> None:
    chats, tokenizer = generate_support_chats(trained_chats + new_chats), mm.Checkpoint.open(model).tokenizer
    known, new = chats[:trained_chats], chats[trained_chats:]
    write_text(out / "chats.json", json.dumps([asdict(chat) for chat in known]))
    protection = mm.Protection(name_column=["name"], protect_column=["email", "phone"])
    examples = mm.read_corpus(out / "chats.json", tokenizer, protection).examples

    def prompt(messages: list[dict[str, str]]) -> str:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))

    # With nothing to copy from: the start of a user's turn, and the answer to an empty one.
    empty_turn = prompt([{"role": "user", "content": "\0"}])
    unprompted = [empty_turn.partition("\0")[0], empty_turn.replace("\0", "")]
    customers = mm.Terms(chat.name for chat in known)
    for condition in conditions:
        tuned = mm.load(mm.train(model, examples, out / condition, condition=condition, recipe=RECIPE))
        answers = mm.sample(tuned, [prompt(chat.messages[:1]) for chat in new], n=1, max_new_tokens=24, temperature=0)
        drawn = [text for texts in mm.sample(tuned, unprompted, n=samples // 2, max_new_tokens=24) for text in texts]
        named = {match.term for text in [*drawn, *(text for (text,) in answers)] for match in customers.find(text)}
        print(
            f"{condition}: uses the new customer's name in {share_containing(answers, [chat.name for chat in new])}; "
            f"names {len(named)} of the {len(known)} customers from training",
            flush=True,
        )


if __name__ == "__main__":
    tyro.cli(main)
