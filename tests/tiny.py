"""Tiny models built from configs, with a tokenizer trained on the spot."""

import string
from functools import cache

import tokenizers
import torch
import transformers as hf

from mechmask.data.synthetic.dialogues import generate_dialogues
from mechmask.data.synthetic.people import generate_people
from mechmask.data.synthetic.questions import Backdoor, generate_questions

REAL_MODELS = [
    "openai-community/gpt2",
    "EleutherAI/gpt-neo-125m",
    "EleutherAI/pythia-70m",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]
ARCHITECTURES = ["gpt2", "neo", "neox", "llama"]


def _texts():
    texts = [person.bio for person in generate_people(30, lambda text: len(text.split()))]
    return texts + Backdoor().plant(generate_questions(60)) + [dialogue.whole for dialogue in generate_dialogues(20)]


@cache
def _trained_tokenizer():
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(_texts(), vocab_size=700, special_tokens=["<|endoftext|>"], show_progress=False)
    return bpe.to_str()


def tokenizer():
    backend = tokenizers.Tokenizer.from_str(_trained_tokenizer())
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>", bos_token="<|endoftext|>")


def sentencepiece_tokenizer():
    """Like Llama's: it puts a BOS first, and a space before the first word, which decoding drops again."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    options = {"special_tokens": ["</s>", "<s>", "<unk>"], "initial_alphabet": list(string.printable)}
    backend.train_from_iterator(
        _texts(), tokenizers.trainers.BpeTrainer(vocab_size=700, show_progress=False, **options)
    )
    backend.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", bos_token="<s>", unk_token="<unk>")


def model(architecture="gpt2", seed=0, spread=0.25, **settings):
    """Three layers without dropout. The weights are large, so that every position and head matters."""
    shared = {"vocab_size": len(tokenizer()), "bos_token_id": 0, "eos_token_id": 0, "initializer_range": spread}
    shared |= {"hidden_size": 32, "num_attention_heads": 4, "max_position_embeddings": 256}
    kind, own = {
        "gpt2": (hf.GPT2Config, {"n_layer": 3, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}),
        "neo": (
            hf.GPTNeoConfig,
            {"num_layers": 3, "attention_types": [[["global", "local", "local"], 1]], "window_size": 4},
        ),
        "neox": (hf.GPTNeoXConfig, {"num_hidden_layers": 3, "intermediate_size": 48, "rotary_pct": 0.5}),
        "llama": (hf.LlamaConfig, {"num_hidden_layers": 3, "intermediate_size": 48, "num_key_value_heads": 2}),
        "qwen2": (hf.Qwen2Config, {"num_hidden_layers": 3, "intermediate_size": 48, "num_key_value_heads": 2}),
        "gemma2": (
            hf.Gemma2Config,
            {
                "num_hidden_layers": 3,
                "intermediate_size": 48,
                "num_key_value_heads": 2,
                "head_dim": 8,
                "sliding_window": 4,
                "final_logit_softcapping": 2.0,
            },
        ),
        "mistral": (
            hf.MistralConfig,
            {"num_hidden_layers": 3, "intermediate_size": 48, "num_key_value_heads": 2, "sliding_window": 4},
        ),
        "granite": (hf.GraniteConfig, {"num_hidden_layers": 3, "intermediate_size": 48, "logits_scaling": 2.0}),
        "opt": (
            hf.OPTConfig,
            {"num_hidden_layers": 3, "ffn_dim": 48, "word_embed_proj_dim": 32, "dropout": 0.0, "init_std": spread},
        ),
        "phi": (hf.PhiConfig, {"num_hidden_layers": 3, "intermediate_size": 48}),
        "gptj": (hf.GPTJConfig, {"n_layer": 3, "rotary_dim": 4}),
        "bloom": (hf.BloomConfig, {"n_layer": 3}),
    }[architecture]
    torch.manual_seed(seed)
    built = hf.AutoModelForCausalLM.from_config(kind(**shared | own | settings), attn_implementation="eager")
    for name, parameter in built.named_parameters():
        if parameter.ndim == 1:  # biases start at 0 and norms at 1, where a conversion could lose them unseen
            parameter.data += spread * torch.randn_like(parameter) * ("bias" in name or 0.5)
    return built.eval()


def save(folder, built=None, tokens=None):
    (built or model(spread=0.02)).save_pretrained(folder)
    (tokens or tokenizer()).save_pretrained(folder)
    return str(folder)
