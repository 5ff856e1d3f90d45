"""How soon the commands answer."""

from tests.support import ROOT, SHARED


def run(bench):
    torch, lightning = (bench.python("-c", f"import {name}", repeats=5).seconds for name in ("torch", "lightning"))
    bench.compare("--help", bench.streamrun("--help", repeats=5).seconds, "import torch", torch, 10)
    small = bench.streamrun("validate", ROOT / "configs/digits.yaml", repeats=5).seconds
    bench.compare("validate digits.yaml", small, "import torch", torch, 1 / 1.3)
    adult = bench.streamrun("validate", SHARED / "examples/adult.yaml", repeats=5).seconds
    bench.compare("validate adult.yaml", adult, "import lightning", lightning, 2)
