"""What `run.json` says about where a run came from."""

import platform
import subprocess
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy
import pyarrow
import torch

import streamrun
from streamrun.files.paths import BUILT_IN
from streamrun.jobs.build import TrainingSetup


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def provenance(setup: TrainingSetup) -> dict[str, Any]:
    device = setup.graph.device
    libraries = {library.__name__: str(library.__version__) for library in (streamrun, torch, numpy, pyarrow)}
    return {
        "versions": {"python": platform.python_version(), **libraries},
        "device": f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu",
        "git": _git(setup.experiment.folders[0]),
        "module_folders": [str(folder) for folder in setup.components.folders if own_modules(setup)],
        "data": data_fingerprints(setup),
        "config": setup.resolved(),
    }


def own_modules(setup: TrainingSetup) -> dict[Path, Path]:
    """The user's files that the experiment imported, by their path beside the config."""
    return setup.components.local_files | setup.readers.local_files


def data_fingerprints(setup: TrainingSetup) -> dict[str, Any]:
    built_in = {str(file): name for name, file in BUILT_IN.items()}
    return {
        name: {
            "files": {
                built_in.get(file, file): digest
                for source in dataset.sources.values()
                for file, digest in source.fingerprints.items()
            },
            "separator": dataset.rows("train").source.separator,
            "splits": {
                split: {"rows": dataset.rows(split).size, "digest": dataset.rows(split).digest()}
                for split in dataset.config.splits
            },
        }
        for name, dataset in setup.datasets.items()
    }


def _git(folder: Path) -> dict[str, Any] | None:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        described = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True, timeout=10).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return {"commit": described.strip().removesuffix("-dirty"), "dirty": "-dirty" in described}
