"""What must hold before several ranks share a run."""

import json
from typing import Any

from streamrun.engine.distributed import Distributed
from streamrun.errors import Mistake
from streamrun.graph.declaration import LOSS, METRIC
from streamrun.jobs.build import TrainingSetup
from streamrun.jobs.provenance import data_fingerprints

_MAY_DIFFER = ("threads", "device", "trackers")


def require_shareable(setup: TrainingSetup, ranks: Distributed) -> None:
    if ranks.size == 1:
        return
    own = _what_must_agree(setup)
    of_main_rank = ranks.broadcast_object(own)
    with ranks.sharing_mistakes():
        for node in setup.graph.having(LOSS, METRIC):
            if node.hooks.compares_rows:
                message = "compares the rows of a batch, and each rank would see only some. Train it on one rank."
                raise Mistake(node.problem(message))
        for what in own:
            if own[what] != of_main_rank[what]:
                raise Mistake(f"this rank and rank 0 differ in their {what}. All need the same config and files.")


def _what_must_agree(setup: TrainingSetup) -> dict[str, Any]:
    training = setup.resolved()["training"]
    return {
        "seed": setup.experiment.seed,
        "data": {name: found["splits"] for name, found in data_fingerprints(setup).items()},
        "training section": {key: value for key, value in training.items() if key not in _MAY_DIFFER},
        "weights": {name: getattr(weight, "shape", None) for name, weight in setup.model.state_dict().items()},
        "fitted encoders": json.dumps(setup.graph.fitted()["encoders"]),
    }
