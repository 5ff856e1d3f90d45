"""Speed, applied from outside. All use of torch's private parts lies in this package.

Training gives the same results without it, up to rounding, and `STREAMRUN_FAST=0` switches it off.
"""

import os

from torch import nn

from streamrun.engine.callbacks import Callback
from streamrun.engine.trainer import Trainer


def is_on() -> bool:
    return os.environ.get("STREAMRUN_FAST") != "0"


def speed_up_layers(model: nn.Module) -> None:
    if is_on():
        from streamrun.engine.fast import onednn

        onednn.attach(model)


def optimizer_class(chosen: type) -> type:
    if not is_on():
        return chosen
    from streamrun.engine.fast.optimizers import without_compiler

    return without_compiler(chosen)


def callbacks() -> list[Callback]:
    if not is_on():
        return []
    from streamrun.engine.fast.finite import QuickFiniteCheck
    from streamrun.engine.fast.optimizers import ClearFadedMomentum
    from streamrun.engine.fast.replay import Replay

    return [QuickFiniteCheck(), Replay(), ClearFadedMomentum()]


def why_not_replayed(trainer: Trainer) -> str | None:
    """What would keep a GPU from replaying this trainer's step, as far as that shows before it has run."""
    if not is_on():
        return "STREAMRUN_FAST is 0"
    from streamrun.engine.fast.eligibility import known_blocker

    return known_blocker(trainer)
