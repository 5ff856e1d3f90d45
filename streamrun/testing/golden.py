"""The `golden` command as an assertion."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from streamrun.config.layers import Overrides
from streamrun.jobs.listener import Listener
from streamrun.tools.golden import golden

UPDATE = "STREAMRUN_UPDATE_GOLDEN"


def check_golden(
    source: str | Path | Mapping[str, Any],
    file: str | Path,
    overrides: Overrides = (),
    *,
    plot: str | Path | None = None,
    **settings: Any,
) -> None:
    """Raises AssertionError unless the batches of a config or a run match a golden file.

    `settings` are the command's options: `streams`, `split`, `batches`, `evaluation`, `digest`, `rtol`, `atol`,
    `image_mse` and `image_mae`.

    With STREAMRUN_UPDATE_GOLDEN=1, a file that is missing or differs is recorded anew. The check then still fails,
    once, so that a variable that was left set cannot make it pass.
    """
    __tracebackhide__ = True
    config = source if isinstance(source, Mapping) else Path(source)
    file = Path(file)
    update = os.environ.get(UPDATE, "0") not in ("", "0")
    if not (update or file.exists()):
        raise AssertionError(f"there is no golden file {file}. Record it by running this with {UPDATE}=1.")
    drawing = Path(plot) if plot and not update else None
    differences = golden(config, overrides, file, settings, Listener(), update=update, plot=drawing).differences
    if differences == []:
        return
    outcome = "was recorded anew." if update else f"differs. If the change is meant, run this with {UPDATE}=1."
    # `differences` is None if there was no file to compare with.
    raise AssertionError("\n".join([f"{file} {outcome}", *(differences or ())]))
