"""The `training` section."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, model_validator

from streamrun.config.batching import Batching
from streamrun.config.values import Count, NonNegative, Positive, Section

DEFAULT_EPOCHS = 10


class Best(Section):
    short_form = "metric"
    metric: str | None = None  # by default the weighted sum of the losses
    mode: Literal["min", "max"] | None = None  # by default what the metric declares


class EarlyStopping(Best):
    short_form = "patience"
    patience: Count
    min_delta: Annotated[float, Field(ge=0)] = 0.0


def _device(name: str) -> str:
    kind, _, index = name.partition(":")
    if name not in ("auto", "cpu", "cuda") and not (kind == "cuda" and index.isdigit()):
        raise ValueError(f"should be auto, cpu, cuda or cuda:N, not '{name}'")
    return name


class Training(Batching):
    """Everything but `optimizer` and `schedule`, whose keys only torch knows."""

    epochs: Count | None = None
    steps: Count | None = None
    accumulate: Count = 1
    warmup: NonNegative = 0
    clip_norm: Positive | None = None
    clip_value: Positive | None = None

    validate_every: Count | None = None
    best: Best = Field(default_factory=Best)
    early_stopping: EarlyStopping | None = None
    stop_at: dict[str, float] = Field(default_factory=dict)
    finish_curriculum: bool = True

    log_every: Count = 50
    checkpoint_every: Count | None = None
    checkpoint_seconds: Positive = 120.0
    keep: NonNegative | Literal["all"] = 0

    device: Annotated[str, AfterValidator(_device)] = "auto"
    precision: Literal["float32", "bf16"] = "float32"
    threads: Annotated[Count, Field(le=1024)] | None = None
    scoring_batch_size: Count | None = None
    capture: bool = True
    deterministic: bool = False
    rank_timeout: Positive = 300.0

    @model_validator(mode="after")
    def _has_a_limit(self) -> "Training":
        if self.epochs is None and self.steps is None:
            self.epochs = DEFAULT_EPOCHS
        return self
