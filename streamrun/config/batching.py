"""The keys of `training` that decide which rows each batch holds."""

from streamrun.config.values import Count, Ramp, Section


class Batching(Section):
    batch_size: Count | dict[str, Count] = 64
    shuffle: bool = True
    drop_last: bool = False

    @property
    def rows_per_batch(self) -> int:
        return sum(self.batch_size.values()) if isinstance(self.batch_size, dict) else self.batch_size

    def ramps(self) -> list[Ramp]:
        """Every value here that follows a schedule."""
        return []
