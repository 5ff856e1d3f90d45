"""Timings beside the peers. Run them alone on the machine: python -m tests.benchmarks [GROUP...]"""
