"""Each module here with a function `run(bench)` is a group."""

import importlib
import os
import pkgutil
import sys
import tempfile
from pathlib import Path

from tests import benchmarks
from tests.benchmarks.harness import Bench

names = [module.name for module in pkgutil.iter_modules(benchmarks.__path__) if module.name != "__main__"]
groups = {
    name: module.run for name in names if hasattr(module := importlib.import_module(f"tests.benchmarks.{name}"), "run")
}
if unknown := set(sys.argv[1:]) - set(groups):
    sys.exit(f"no group is named {', '.join(unknown)}. The groups are: {', '.join(groups)}.")

print("| work | streamrun | peer | peer's | ratio | target | |\n| --- | --- | --- | --- | --- | --- | --- |")
for name in sys.argv[1:] or groups:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STREAMRUN_CACHE"] = str(Path(folder) / "cache")
        groups[name](Bench(Path(folder)))
