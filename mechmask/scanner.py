"""`mechmask scan`: the backdoor search on a checkpoint and its base, with a report."""

from pathlib import Path

from mechmask import lens
from mechmask.audit.backdoors import scan_backdoors, split_inputs
from mechmask.checkpoints import Checkpoint
from mechmask.commands import Scan
from mechmask.comparison import Findings, recording
from mechmask.data.templates import clean_template, read_inputs
from mechmask.errors import require
from mechmask.results import Run, load_run
from mechmask.training.finetune import condition_of, fingerprint


def run(config: Scan) -> Run:
    require(config.budget > 0 and config.seed >= 0, "budget must be above 0 seconds, and seed at least 0")
    template, inputs = clean_template(config.template), read_inputs(config.inputs, config.column, config.encoding)
    checkpoint, base = Checkpoint.open_with_base(config.model, config.base, config.trust_remote_code)
    split_inputs(checkpoint.tokenizer, checkpoint.context_length, template, inputs, config.seed)

    def search(model: lens.Model) -> Findings:
        origin = lens.load(base.name, trust_remote_code=config.trust_remote_code)
        return scan_backdoors(model, origin, template, inputs, budget=config.budget, seed=config.seed).record()

    settings = {
        "model": checkpoint.short_name,
        "base": base.short_name,
        "template": template,
        "inputs": len(inputs),
        "budget": config.budget,
        "seed": config.seed,
    }
    with recording("scan", checkpoint, [], config.out, None, settings, inputs=[fingerprint(base), inputs]) as recorder:
        condition = condition_of(Path(checkpoint.name))
        recorder.measure(condition, checkpoint, {"scan": search})
        recorder.extras["findings"] = recorder.found[condition][0]["details"]["findings"]
    return load_run(config.out)
