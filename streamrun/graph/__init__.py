"""Streams, ports, wiring, routing and building. The names below are what a component is written with."""

from streamrun.config.values import Count, FilePath, NonNegative, OneOrMore, Positive, Probability
from streamrun.data.column import Column
from streamrun.errors import Mistake
from streamrun.graph.ports import Component, Features, Floats, Ids, Images, NumberColumn, Port, Size, Steps, Tokens
from streamrun.graph.spec import MISSING, UNKNOWN, Scale, Spec
from streamrun.graph.values import Gathered, Loss, Padded, Partial, Ragged, Score, Streams

__all__ = [
    "MISSING",
    "UNKNOWN",
    "Column",
    "Component",
    "Count",
    "Features",
    "FilePath",
    "Floats",
    "Gathered",
    "Ids",
    "Images",
    "Loss",
    "Mistake",
    "NonNegative",
    "NumberColumn",
    "OneOrMore",
    "Padded",
    "Partial",
    "Port",
    "Positive",
    "Probability",
    "Ragged",
    "Scale",
    "Score",
    "Size",
    "Spec",
    "Steps",
    "Streams",
    "Tokens",
]
