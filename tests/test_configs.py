"""Every config in configs/ is pinned by a golden file. docs/golden.md says how to record one."""

import pytest
from PIL import Image

from streamrun.graph.declaration import ENCODER, LOSS
from streamrun.graph.wiring import column_of
from streamrun.jobs.build import prepare
from streamrun.testing import check_golden
from tests.support import ROOT

CONFIGS, GOLDEN = ROOT / "configs", ROOT / "tests/golden/configs"
NAMES = sorted(path.relative_to(CONFIGS).with_suffix("").as_posix() for path in CONFIGS.rglob("*.yaml"))

# Encoded data is exact on any machine, and a digest gives none of it away. The first losses pin the model: they get
# a tolerance, and no dropout, whose draws differ between processors.
SETTINGS = {"batches": 2, "digest": True, "evaluation": True}
TOLERANCE = {"rtol": 1e-4}

# Only these streams are pinned where the others need a download.
STREAMS = {
    "image_folder_resnet": ["label", "target"],
    "sms_minilm": ["text", "target"],
}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.mark.parametrize("name", NAMES)
def test_a_config_gives_its_golden_batches(request, project, monkeypatch, cache, name):
    monkeypatch.setenv("STREAMRUN_CACHE", str(cache))
    config, file, overrides = CONFIGS / f"{name}.yaml", GOLDEN / f"{name}.npz", []
    if name == "image_folder_resnet":
        for number in range(20):
            (folder := project.path / f"images/class{number % 2}").mkdir(parents=True, exist_ok=True)
            Image.new("L", (4, 4), number).save(folder / f"{number:02}.png")
        overrides = [f"parameters.data_dir={project.path}"]
    elif "builtin:" not in config.read_text():
        overrides = [f"parameters.data_dir={request.getfixturevalue('shared')}/data"]
    if file.exists():
        check_golden(config, file, overrides)
    elif name in STREAMS:
        check_golden(config, file, overrides, streams=STREAMS[name], **SETTINGS)
    else:
        nodes = prepare(config, overrides).graph.having(ENCODER, LOSS)
        streams = [node.name for node in nodes if not column_of(node.name)]
        check_golden(config, file, overrides, streams=streams, **SETTINGS, **TOLERANCE)


def test_every_config_has_a_golden_file():
    assert sorted(path.relative_to(GOLDEN).with_suffix("").as_posix() for path in GOLDEN.rglob("*.npz")) == NAMES
