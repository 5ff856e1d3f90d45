"""Which components a trained run needs for some streams. The others are not built, nor need their code be there."""

from collections.abc import Iterable, Mapping
from typing import Any

from streamrun.graph.declaration import LOSS, METRIC, MODEL
from streamrun.graph.wiring import Wiring

Outline = Mapping[str, Mapping[str, Any]]  # `Node.outline()` by name, as the run saved it


def needed_components(wiring: Wiring, streams: Iterable[str], outline: Outline) -> set[str]:
    """Those behind the streams, and the losses and metrics from which they learn their classes or units."""
    needed = wiring.with_upstream(_component_of(stream) for stream in streams)
    while teachers := {name for name in outline.keys() - needed if _pupils(name, outline) & needed}:
        needed = wiring.with_upstream(needed | teachers)
    return needed


def _pupils(name: str, outline: Outline) -> set[str]:
    """The models that a loss or metric compares with a stream other than the one that they take their size from."""
    if outline[name]["role"] not in (LOSS, METRIC):
        return set()
    compared = [stream for streams in outline[name]["inputs"].values() for stream in streams][:2]
    pupils = set()
    for stream, other in zip(compared, reversed(compared), strict=True):
        source = outline.get(_component_of(stream))
        if source and source["role"] == MODEL and (stream not in outline or other not in source["sized_by"].values()):
            pupils.add(_component_of(stream))
    return pupils


def _component_of(stream: str) -> str:
    return stream.partition(".")[0]
