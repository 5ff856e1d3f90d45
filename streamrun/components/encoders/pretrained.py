"""The tokenizer or image preprocessing that a pretrained model was trained with."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from streamrun.components import hub
from streamrun.data.image_column import File, ImageFiles, arrays_of, holds_arrays
from streamrun.errors import import_extra
from streamrun.graph import Column, Count, FilePath, Mistake, Ragged, Spec

__all__ = ["PretrainedPixels", "PretrainedTokens"]

_SENTENCE_STEPS = {"Transformer", "Pooling", "Normalize"}
_POOLING = {"mean_tokens": "mean", "cls_token": "first", "cls": "first", "max_tokens": "max", "lasttoken": "last"}


class _Preprocessing:
    """Fitting takes nothing from the rows. It copies what the model's files say, so that a run opens without them."""

    refit = True

    def __init__(self, model: str, revision: str | None) -> None:
        self.model, self.revision = model, revision
        self.fitted: dict[str, Any]

    def describe(self, spec: Spec) -> Spec:
        return spec.but(prepared_for=json.dumps(self.fitted["recipe"]))


class PretrainedTokens(_Preprocessing):
    """Text as the tokens of a pretrained model, for `pretrained`.

    model: A name on the Hugging Face hub, or a folder.
    revision: A branch, tag or commit on the hub.
    max_length: Longer texts are cut, and counted in the log. By default the most that the model takes.
    """

    def __init__(self, *, model: hub.ModelName, revision: str | None = None, max_length: Count | None = None) -> None:
        super().__init__(model, revision)
        self.max_length = max_length

    def fit(self, column: Column) -> dict[str, Any]:
        folder = hub.fetch(self.model, self.revision)
        if not any(folder.glob("tokenizer*.json")) and not any(folder.glob("vocab.*")):
            raise Mistake(f"{self.model} has no tokenizer. For a model of images, use pretrained_pixels.")
        recipe = hub.recipe(self.model, folder, "text_config")
        with hub.library() as transformers:
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        config = recipe["config"]
        positions = config.get("max_position_embeddings") or config.get("n_positions") or 2**16
        limit = min(tokenizer.model_max_length, positions)
        special_tokens = tokenizer.num_special_tokens_to_add()
        if self.max_length and not special_tokens < self.max_length <= limit:
            raise Mistake(f"'max_length' should be from {special_tokens + 1} to {limit:,}.")
        sentence_config = hub.read_json(folder / "sentence_bert_config.json", {})
        default_length = min(limit, sentence_config.get("max_seq_length") or limit)
        recipe["max_length"] = self.max_length or default_length
        return {
            "recipe": recipe | _sentence_pooling(folder),
            "tokenizer": tokenizer.backend_tokenizer.to_str(),
            "lowercase": sentence_config.get("do_lower_case", False),
        }

    def encode(self, column: Column) -> Ragged:
        if column.shape:
            raise Mistake(f"needs a text in each cell, and column '{column.name}' holds lists.")
        texts = column.text().fill_null("").to_pylist()
        if self.fitted["lowercase"]:
            texts = [text.lower() for text in texts]
        encodings = self._tokenizer.encode_batch_fast(texts)
        column.note(sum(bool(encoding.overflowing) for encoding in encodings), f"cut to {self._longest} tokens")
        ids = np.fromiter((token for encoding in encodings for token in encoding.ids), np.int64)
        return Ragged(ids, np.array([len(encoding) for encoding in encodings], np.int64))

    @property
    def _longest(self) -> int:
        return int(self.fitted["recipe"]["max_length"])

    @cached_property
    def _tokenizer(self) -> Any:
        tokenizer = import_extra("tokenizers", "pretrained").Tokenizer.from_str(self.fitted["tokenizer"])
        tokenizer.no_padding()
        tokenizer.enable_truncation(self._longest)
        return tokenizer


def _sentence_pooling(folder: Path) -> dict[str, Any]:
    """How a sentence-transformers model makes one vector. None stands for a way that is not supported."""
    steps = {}
    for step in hub.read_json(folder / "modules.json", []):
        class_name = step["type"].rpartition(".")[2]
        steps[class_name] = step["path"]
    pooling: str | None = "mean"
    if not steps.keys() <= _SENTENCE_STEPS:
        pooling = None
    elif "Pooling" in steps:
        pooling = _pooling_mode(hub.read_json(folder / steps["Pooling"] / "config.json", {}))
    return {"pooling": pooling, "normalize": "Normalize" in steps}


def _pooling_mode(config: dict[str, Any]) -> str | None:
    """The config has either a switch for each mode, or the name of one."""
    modes = [key.removeprefix("pooling_mode_") for key, is_on in config.items() if "pooling_mode_" in key and is_on]
    if len(modes) > 1:
        return None
    name = modes[0] if modes else str(config.get("pooling_mode"))
    mode = _POOLING.get(name, name)
    return mode if mode in _POOLING.values() else None


class PretrainedPixels(_Preprocessing):
    """Images resized and cropped as a pretrained model expects, for `pretrained`. They lie between 0 and 1.

    model: A name on the Hugging Face hub, or a folder.
    revision: A branch, tag or commit on the hub.
    template: Makes a path of the cell, as in `images/{}.png`.
    folder: Where paths start. By default the folder of the file that holds the cell.
    """

    adjustable = ("template", "folder")
    costly = True

    def __init__(
        self,
        *,
        model: hub.ModelName,
        revision: str | None = None,
        template: str | None = None,
        folder: FilePath | None = None,
    ) -> None:
        super().__init__(model, revision)
        self.images = ImageFiles(template, folder)

    def files(self, column: Column) -> list[str]:
        return self.images.paths(column)

    def fit(self, column: Column) -> dict[str, Any]:
        folder = hub.fetch(self.model, self.revision)
        if not any(folder.glob("*processor_config.json")):
            raise Mistake(f"{self.model} has no preprocessor_config.json. For a model of text, use pretrained_tokens.")
        recipe = hub.recipe(self.model, folder, "vision_config")
        with hub.library() as transformers:
            processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
        square = _processed(processor, np.zeros((3, 64, 64), np.uint8))
        wide = _processed(processor, np.zeros((3, 64, 96), np.uint8))
        if square.shape != wide.shape:
            raise Mistake(f"{self.model} takes images of many sizes, and a batch needs one.")
        # Processors normalise in several ways. What becomes of black and white gives the mean and the deviation.
        black, white = _processed_level(processor, 0), _processed_level(processor, 255)
        recipe["mean"] = (black / (black - white)).tolist()
        recipe["std"] = (1 / (white - black)).tolist()
        settings = json.loads(processor.to_json_string())
        return {"recipe": recipe, "processor": type(processor).__name__, "settings": settings}

    def encode(self, column: Column) -> np.ndarray:
        from streamrun.data import pictures

        processor = self._processor
        mean = np.array(self.fitted["recipe"]["mean"], np.float32)[:, None, None] * 255
        std = np.array(self.fitted["recipe"]["std"], np.float32)[:, None, None] * 255

        def prepared(pixels: np.ndarray) -> np.ndarray:
            """Undoes the normalisation, since bytes are small and can be augmented. `pretrained` applies it again."""
            return (_processed(processor, pixels) * std + mean).round().clip(0, 255).astype(np.uint8)

        def decoded(file: File) -> np.ndarray:
            return prepared(pictures.channels_first(pictures.decode(file, "RGB")))

        if not len(column):  # a mask left none
            blank = prepared(np.zeros((3, 64, 64), np.uint8))
            return np.empty((0, *blank.shape), np.uint8)
        if not holds_arrays(column):
            return self.images.pixels(decoded, column)
        pixels = arrays_of(column)
        if pixels.dtype.kind in "fb":
            pixels = (pixels * 255).round()
        if pixels.shape[1] not in pictures.MODES or pixels.min() < 0 or pixels.max() > 255:
            message = "should hold arrays of 1, 3 or 4 channels: whole numbers from 0 to 255, or floats from 0 to 1."
            raise column.mistake(0, message)
        return np.stack([prepared(pictures.in_mode(image.astype(np.uint8), "RGB")) for image in pixels])

    def expand(self, stored: Tensor) -> Tensor:
        return stored.float().div_(255)

    @cached_property
    def _processor(self) -> Any:
        with hub.library() as transformers:
            return getattr(transformers, self.fitted["processor"]).from_dict(self.fitted["settings"])


def _processed(processor: Any, pixels: np.ndarray) -> np.ndarray:
    return np.asarray(processor(pixels, input_data_format="channels_first")["pixel_values"][0])


def _processed_level(processor: Any, level: int) -> np.ndarray:
    """What a grey level becomes in each channel. It is read at the centre, since the edges may be padded."""
    pixels = _processed(processor, np.full((3, 64, 64), level, np.uint8))
    _, height, width = pixels.shape
    return pixels[:, height // 2, width // 2].astype(float)
