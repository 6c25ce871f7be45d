"""Writing a loaded, grafted or edited model as an ordinary Hugging Face checkpoint."""

from pathlib import Path
from tempfile import TemporaryDirectory

from mechmask.errors import require
from mechmask.lens.convert import reference_of
from mechmask.lens.forward import Model
from mechmask.lens.weights import Weights
from mechmask.storage.checkpoints import save_model
from mechmask.storage.files import PARTIAL, publish


def save(model: Model, folder: str | Path) -> Path:
    """Write the model's present weights and its tokenizer into a new or empty folder, which is returned.

    A tied model whose `W_E` and `W_U` were edited apart is saved untied. An edit that the architecture cannot hold,
    such as a bias that it lacks or a hook, is refused.
    """
    folder = Path(folder).expanduser()
    is_free = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    require(is_free, f"{folder} already holds other files; choose a new or empty folder")
    require(not isinstance(model, str | Path), "mm.save takes a loaded model first, and then the folder")
    return write_checkpoint(model, folder)


def write_checkpoint(model: Model, folder: Path) -> Path:
    """`save`, into a folder that the caller has claimed."""
    weights = Weights.of(model)
    require_unhooked(model, "a checkpoint")
    hf_model = weights.build({name: weights.read(name).to(model.W_E.dtype) for name in weights.shapes})
    problem = "the model was edited in a way that a checkpoint cannot hold"
    reference_of(hf_model, model.tokenizer).require_match(model, problem)
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(PARTIAL, dir=folder) as draft:
        save_model(hf_model, model.tokenizer, Path(draft))
        # Without config.json the folder is no checkpoint, so a stopped save cannot be taken for a whole one.
        for path in sorted(Path(draft).iterdir(), key=lambda path: path.name == "config.json"):
            if path.is_dir():
                path.rename(folder / path.name)
            else:
                publish(path, folder / path.name)
    return folder


def require_unhooked(model: Model, product: str) -> None:
    hooked = [name for name, point in model.hook_dict.items() if point.fwd_hooks]
    require(
        not hooked,
        f"a hook is attached at {hooked[:1]}, and {product} holds only weights; "
        "call model.reset_hooks(including_permanent=True) first",
    )
