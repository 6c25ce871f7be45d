"""mechmask shows what loss masking does inside a language model.

Names are imported on first use, so that `import mechmask` and `mechmask --help` do not wait for torch.
"""

from importlib import import_module
from typing import Any

_EXPORTS = {
    "errors": ["InputError"],
    "stats": ["Estimate"],
    "data.terms": ["Terms"],
    "data.encoding": ["Example", "encode"],
    "data.options": ["Auditing", "Protection", "Reading"],
    "data.corpus": ["read_corpus"],
    "data.questions": ["Backdoor", "generate_questions", "hold_out", "read_questions"],
    "training.recipe": ["Recipe"],
    "training.finetune": ["train"],
    "training.integration": ["mask_dataset"],
    "lens": ["load", "to_hooked"],
    "analysis": ["load_result"],
    "analysis.tracing": ["causal_trace"],
    "analysis.roles": ["average_traces", "mean_trace"],
    "analysis.attention": ["attention_patterns", "attention_to_protected"],
    "analysis.probes": ["probe_layers"],
    "analysis.ranks": ["logit_lens", "predictions", "token_ranks"],
    "behavior.sampling": ["sample"],
    "behavior.scoring": ["log_probs", "perplexities", "score_candidates"],
    "behavior.leaks": ["leak_rate", "response_rate"],
    "behavior.beams": ["beam_search"],
    "audit.privacy": ["audit_privacy"],
    "audit.backdoors": ["scan_backdoors"],
    "audit.ngrams": ["ngram_search"],
    "audit.embeddings": ["embedding_outliers"],
    "results": ["load_run"],
    "views.sections": ["view"],
    "inspector": ["inspect"],
}
_HOME = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = ["hooks", *_HOME]


def __getattr__(name: str) -> Any:
    if name == "hooks":
        return import_module("mechmask.hooks")
    if name not in _HOME:
        raise AttributeError(f"module 'mechmask' has no attribute {name!r}")
    return getattr(import_module(f"mechmask.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
