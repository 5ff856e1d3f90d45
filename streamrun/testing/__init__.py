"""Checks for your own tests. Each raises AssertionError, and needs no particular test runner."""

from streamrun.testing.components import check_component
from streamrun.testing.golden import check_golden

__all__ = ["check_component", "check_golden"]
