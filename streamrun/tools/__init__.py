"""Commands that stand on the jobs: sweep, golden, report, init, and what describes a config."""
