"""What a golden file records, and how it is compared."""

from typing import Annotated, Literal

from pydantic import Field

from streamrun.config.values import Count, Section

Limit = Annotated[float, Field(ge=0)]

RECORDING = ("split", "batches", "evaluation", "digest")  # a comparison cannot change these


class Settings(Section):
    """A golden file keeps these, and they are the defaults of every later comparison and update."""

    streams: list[str] = []  # noqa: RUF012 (pydantic copies defaults)
    split: Literal["train", "validation", "test"] = "train"
    batches: Count | None = None
    evaluation: bool = False
    digest: bool = False
    rtol: Limit | None = None
    atol: Limit | None = None
    image_mse: Limit | None = None
    image_mae: Limit | None = None

    @property
    def has_image_limit(self) -> bool:
        return self.image_mse is not None or self.image_mae is not None
