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
from streamrun.data.dataset import Dataset
from streamrun.files.paths import BUILT_IN
from streamrun.jobs.build import TrainingSetup


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def provenance(setup: TrainingSetup) -> dict[str, Any]:
    device = setup.graph.device
    libraries = {library.__name__: str(library.__version__) for library in (streamrun, torch, numpy, pyarrow)}
    module_folders = setup.components.folders if own_modules(setup) else []
    return {
        "versions": {"python": platform.python_version(), **libraries},
        "device": f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu",
        "git": _git(setup.experiment.folders[0]),
        "module_folders": [str(folder) for folder in module_folders],
        "data": data_fingerprints(setup),
        "config": setup.resolved(),
    }


def own_modules(setup: TrainingSetup) -> dict[Path, Path]:
    """The user's files that the experiment imported, by their path beside the config."""
    return setup.components.local_files | setup.readers.local_files


def data_fingerprints(setup: TrainingSetup) -> dict[str, Any]:
    return {name: _fingerprints(dataset) for name, dataset in setup.datasets.items()}


def _fingerprints(dataset: Dataset) -> dict[str, Any]:
    built_in = {str(file): name for name, file in BUILT_IN.items()}
    files = {}
    for source in dataset.sources.values():
        for file, digest in source.fingerprints.items():
            files[built_in.get(file, file)] = digest
    splits = {}
    for split in dataset.config.splits:
        rows = dataset.rows(split)
        splits[split] = {"rows": rows.size, "digest": rows.digest()}
    return {"files": files, "separator": dataset.rows("train").source.separator, "splits": splits}


def _git(folder: Path) -> dict[str, Any] | None:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        described = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True, timeout=10).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return {"commit": described.strip().removesuffix("-dirty"), "dirty": "-dirty" in described}
