"""Readers turn one file into Arrow batches.

A reader is a class whose keyword-only arguments are its options, listed in its module's `__all__`. `protocols` says
what it must and may offer.
"""
