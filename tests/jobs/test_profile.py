import json
import re

PARTS = """
import time

import torch


class Slow(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * float(x.sum() > -1e9))
    backward = staticmethod(lambda ctx, gradient: time.sleep(0.02) or gradient)


def slow(x):
    return Slow.apply(x)
"""


def test_a_profile_names_the_slow_component_and_what_prevents_replay_and_changes_no_bit(project, monkeypatch):
    monkeypatch.setenv("STREAMRUN_FAST", "1")  # without it, nothing is asked about replay
    project.write("parts.py", PARTS)
    arguments = [
        project.classifier(),
        "pipeline.late={type: parts.slow, inputs: logits}",
        "pipeline.loss.inputs=[late, target]",
    ]
    shown = project.run("train", *arguments, "--profile", "--run-dir", "run").stdout
    rows = {name: rest for name, *rest in (re.split(r"  +", line) for line in shown.splitlines())}
    assert float(rows["late"][3]) >= 8 * 0.02  # a sleep lasts at least that long, however busy the machine
    assert {"logits", "data", "optimizer", "validation", "logs and checkpoints", "test and exports"} <= rows.keys()
    assert "'late' calls float()" in shown
    events = json.loads((project.path / "run/trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "late backward" for event in events) == 8
    best = "checkpoints/best.safetensors"
    assert (project.path / "run" / best).read_bytes() == (project.train(*arguments) / best).read_bytes()
