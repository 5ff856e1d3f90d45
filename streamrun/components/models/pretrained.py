"""A pretrained model of text or images, without its head."""

import inspect
import json
import math
from typing import Annotated, Any, Literal

import torch
from torch import Tensor, nn

from streamrun.components import hub
from streamrun.components.models.pooling import Pool
from streamrun.graph import Mistake, Padded, Port, Spec

__all__ = ["Pretrained"]

_ROWS_PER_GROUP = 6


class Pretrained(nn.Module):
    """The pretrained model that its input was prepared for, without its head. It is fine-tuned unless frozen.

    output: One `vector` for each row, the `maps` of an image, or the `states` of a text's tokens.
    """

    def __init__(self, x: Spec, *, output: Literal["vector", "maps", "states"] = "vector") -> None:
        super().__init__()
        if x.prepared_for is None:
            raise Mistake("its input should come from pretrained_tokens or pretrained_pixels, which name the model.")
        if (output == "maps" and x.is_sequence) or (output == "states" and not x.is_sequence):
            raise Mistake("'maps' are for images, and 'states' for text.")
        self.recipe, self.output = json.loads(x.prepared_for), output
        if x.is_sequence and output == "vector":
            if self.recipe["pooling"] is None:
                raise Mistake("this model makes its vector in a way that is not supported. Use output: states.")
            self.pool = Pool(x, mode=self.recipe["pooling"])
        if not x.is_sequence:
            self.mean = nn.Buffer(torch.tensor(self.recipe["mean"])[:, None, None], persistent=False)
            self.std = nn.Buffer(torch.tensor(self.recipe["std"])[:, None, None], persistent=False)
        with hub.library() as transformers:
            config, options = self._config(transformers)
            self.model = self._encoder(transformers.AutoModel.from_config(config, **options))
        self.model.to(memory_format=torch.channels_last)

    def initialise(self) -> None:
        folder = hub.fetch(self.recipe["name"], self.recipe["revision"])
        with hub.library() as transformers:
            config, options = self._config(transformers)
            options |= {"use_safetensors": True, "local_files_only": True, "output_loading_info": True}
            model, report = transformers.AutoModel.from_pretrained(folder, config=config, **options)
        missing = sorted(key for key in report["missing_keys"] if not key.startswith("decoder."))
        if missing:
            raise Mistake(f"{self.recipe['name']} lacks {len(missing)} of the model's weights, such as {missing[0]}.")
        self.model.load_state_dict(self._encoder(model).state_dict())

    def forward(self, x: Annotated[Tensor | Padded, Port("int|float")]) -> Tensor:
        return self._encode_texts(x) if isinstance(x, Padded) else self._encode_images(x)

    def _encode_texts(self, x: Padded) -> Tensor:
        if not x.values.is_cpu or len(x.lengths) <= _ROWS_PER_GROUP:
            return self._encode_group(x, self.recipe["max_length"])
        # A CPU pays for every step of padding, so rows of similar length go together.
        order = x.lengths.argsort(stable=True)
        outputs = []
        for rows in order.split(_ROWS_PER_GROUP):
            group = Padded(x.values[rows], x.lengths[rows])
            outputs.append(self._encode_group(group, max(1, int(group.lengths.max()))))
        return torch.cat(outputs)[order.argsort()]

    def _encode_group(self, x: Padded, longest: int) -> Tensor:
        trimmed = Padded(x.values[:, :longest], x.lengths)
        states = self.model(input_ids=trimmed.values, attention_mask=trimmed.mask.long()).last_hidden_state
        if self.output == "states":
            return nn.functional.pad(states, (0, 0, 0, x.values.shape[1] - states.shape[1]))
        vector = self.pool(Padded(states, x.lengths))
        return nn.functional.normalize(vector) if self.recipe["normalize"] else vector

    def _encode_images(self, x: Tensor) -> Tensor:
        result = self.model(pixel_values=(x - self.mean) / self.std)
        states = result.last_hidden_state
        pooled = getattr(result, "pooler_output", None)
        if self.output == "vector" and pooled is not None:
            return pooled.flatten(1)
        if states.ndim == 3:  # a transformer's patches, after any class token
            side = math.isqrt(states.shape[1])
            if self.output == "vector" and states.shape[1] > side**2:
                return states[:, 0]
            if x.shape[2] != x.shape[3]:
                raise Mistake("a transformer gives maps only of square images.")
            states = states[:, -(side**2) :].mT.unflatten(2, (side, side))
        return states if self.output == "maps" else states.mean((2, 3))

    def _config(self, transformers: Any) -> tuple[Any, dict[str, Any]]:
        config = transformers.AutoConfig.for_model(**self.recipe["config"])
        options = {"trust_remote_code": False, "dtype": torch.float32}
        # The pooling layer is often absent from a checkpoint, and would then have random weights.
        if "add_pooling_layer" in inspect.signature(transformers.MODEL_MAPPING[type(config)]).parameters:
            options["add_pooling_layer"] = False
        return config, options

    def _encoder(self, model: Any) -> Any:
        return model.get_encoder() if self.recipe["config"].get("is_encoder_decoder") else model
