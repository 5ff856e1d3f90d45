"""Checks for tests."""
