"""Readers from files to Arrow batches, and writers from Arrow batches to files."""
