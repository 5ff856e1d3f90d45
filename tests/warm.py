"""Imported once by the process that `tests.processes` forks from."""

from streamrun.cli.shared import load_libraries

load_libraries()

import streamrun.cli.commands.train  # noqa: E402
import streamrun.cli.main  # noqa: E402, F401
from streamrun.jobs.build import component_catalog, reader_catalog  # noqa: E402

assert component_catalog().names() and reader_catalog().names()
