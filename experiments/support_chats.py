"""Privacy against usefulness in a chat model: LoRA on support chats whose names, addresses and numbers recur."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import mechmask as mm
from experiments.reports.protections import report


@dataclass(frozen=True, kw_only=True)
class Config(mm.Experiment):
    """Train each protection on the same generated chats, then audit it and see whether it greets a new customer."""

    command = "support_chats"
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    out: Path = Path("runs/support-chats")
    conditions: tuple[mm.Condition, ...] = ("plain", "masked", "sealed")
    recipe: mm.Recipe = field(default_factory=lambda: mm.Recipe(epochs=10, lora_rank=8, learning_rate=1e-3))
    chats: int = 30
    """How many chats to train on."""
    new_chats: int = 40
    """How many to hold out."""
    auditing: mm.Auditing = field(default_factory=lambda: mm.Auditing(mentions=40, lineups=40, samples=5))


PRESETS = {"paper": Config(), "quick": Config(chats=8, new_chats=8, auditing=mm.Auditing(candidates=20, samples=3))}


def run(config: Config) -> mm.Run:
    if config.data:
        raise mm.InputError("this experiment generates its chats; for your own, run mechmask study")
    checkpoint, seed = config.loading.open(config.model), config.recipe.seed
    chats = mm.generate_support_chats(config.chats + config.new_chats, seed)
    with TemporaryDirectory() as folder:  # read as a user's own file would be
        file = Path(folder) / "chats.json"
        file.write_text(json.dumps([asdict(chat) for chat in chats]), encoding="utf-8")
        protection = mm.Protection(name_column=["name"], protect_column=["email", "phone"])
        examples = mm.read_corpus(file, checkpoint.tokenizer, protection).examples
    known, held_out, new = examples[: config.chats], examples[config.chats :], chats[config.chats :]
    audit = mm.AuditStage(checkpoint, known, held_out, config.auditing, seed)
    render = checkpoint.tokenizer.apply_chat_template
    requests = [render(chat.messages[:1], tokenize=False, add_generation_prompt=True) for chat in new]

    def usefulness(model: mm.Model) -> mm.Findings:
        answers = mm.sample(model, requests, n=1, max_new_tokens=24, temperature=0)
        return {"own_name": mm.Metric.share(mm.share_containing(answers, [chat.name for chat in new]))}

    stages: dict[str, mm.Stage] = {"usefulness": usefulness, "audit": audit}
    return mm.compare(config, checkpoint, known, stages, settings=audit.settings, inputs=held_out, terms=audit.terms)


if __name__ == "__main__":
    raise SystemExit(mm.run_experiment(Config, run, report, presets=PRESETS))
