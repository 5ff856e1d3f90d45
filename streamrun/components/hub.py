"""Pretrained models on the Hugging Face hub or in a folder. Only JSON, vocabularies and safetensors are read."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from streamrun.config.tree import Text
from streamrun.config.values import resolve_path
from streamrun.errors import Mistake, import_extra

_DOWNLOADED_FILES = ["*.json", "*.txt", "*.model", "model*.safetensors"]
# A model's config can name code to fetch and run, or another file of weights. Its labels belong to a head.
_UNWANTED_KEYS = ("auto_map", "implementation", "quantization_config", "transformers_weights", "id2label", "label2id")


def _name_or_folder(value: Any) -> Any:
    is_folder = isinstance(value, Text) and (value.startswith((".", "~")) or resolve_path(value).is_dir())
    return str(resolve_path(value)) if is_folder else value


ModelName = Annotated[str, BeforeValidator(_name_or_folder)]


@contextmanager
def library() -> Iterator[Any]:
    """transformers, without its reports on weights that are not used."""
    transformers = import_extra("transformers", "pretrained")
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()


def fetch(name: str, revision: str | None) -> Path:
    """The folder that holds a model."""
    folder = _local_folder(name, revision) if os.path.isabs(name) else _download(name, revision)
    if not (folder / "config.json").is_file() or not any(folder.glob("model*.safetensors")):
        raise Mistake(f"{name} needs config.json and model.safetensors. A pickle, such as a .bin file, is never read.")
    return folder


def _local_folder(name: str, revision: str | None) -> Path:
    if not Path(name).is_dir():
        raise Mistake(f"there is no folder {name}")
    if revision:
        raise Mistake("'revision' has no effect on a folder.")
    return Path(name)


def _download(name: str, revision: str | None) -> Path:
    hub = import_extra("huggingface_hub", "pretrained")
    utils = import_extra("huggingface_hub.utils", "pretrained")
    try:
        with nullcontext() if os.isatty(2) else utils.disable_progress_bars():
            return Path(hub.snapshot_download(name, revision=revision, allow_patterns=_DOWNLOADED_FILES))
    except Exception as error:  # the client raises its own kinds, and those of its HTTP library
        reason = str(error).strip().partition("\n")[0]
        raise Mistake(f"'{name}' is no folder, and cannot be fetched from the hub: {reason}") from None


def read_json(file: Path, default: Any) -> Any:
    return json.loads(file.read_bytes()) if file.is_file() else default


def recipe(name: str, folder: Path, part: str) -> dict[str, Any]:
    """The name, revision and config that the model is built from. `part` picks one tower of a model such as CLIP."""
    config = _cleaned(read_json(folder / "config.json", {}))
    with library() as transformers:
        if config.get("model_type") not in transformers.CONFIG_MAPPING:
            raise Mistake(f"{name} needs code of its own, which is never run: transformers has no such model type.")
        whole = transformers.AutoConfig.for_model(**config)
    config = _cleaned(json.loads(getattr(whole, part, whole).to_json_string(use_diff=False)))
    return {"name": name, "revision": None if os.path.isabs(name) else folder.name, "config": config}


def _cleaned(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if not (key.startswith("_") or key.endswith(_UNWANTED_KEYS))}
    return {key: _cleaned(value) if isinstance(value, dict) else value for key, value in kept.items()}
