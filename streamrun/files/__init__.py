"""Paths, downloads, archives, hashing and the cache."""
