"""Every command as a whole process, on a table and on one 100 times larger. No slow corner should grow faster."""

SIZES = (3_700, 370_000)


def write_table(path, rows):
    import numpy as np
    import pandas as pd

    random = np.random.default_rng(rows)
    table = pd.DataFrame(random.normal(size=(rows, 9)).round(4)).add_prefix("x")
    table["town"] = random.choice([f"town {number}" for number in range(37)], rows)
    table["day"] = (np.datetime64("2020-01-01") + random.integers(0, 900, rows)).astype(str)
    table["kind"] = np.where(table.x0 + table.x1 > 0, "high", np.where(table.x2 > 0, "low", "other"))
    table.to_csv(path, index=False)


def run(bench):
    for rows in SIZES:
        write_table(table := bench.folder / f"table{rows}.csv", rows)
        config, run, golden = f"table{rows}.yaml", bench.fresh(), bench.fresh("golden").with_suffix(".npz")
        commands = {
            "init": ["init", table, "--target", "kind"],
            "validate": ["validate", config],
            "train, 2 epochs": ["train", config, "training.epochs=2", "--run-dir", run],
            "resume, 1 epoch": ["train", "--resume", run, "training.epochs=3"],
            "test": ["test", run],
            **{
                f"export-streams, {kind}": ["export-streams", run, "--data", table, "--output", f"out.{kind}"]
                for kind in ("csv", "jsonl", "parquet", "npz")
            },
            "golden --update": ["golden", config, "--file", golden, "--update"],
            "golden": ["golden", config, "--file", golden],
            "sweep, 4 trials": ["sweep", config, "seed=1,2,3,4", "training.epochs=1", "--run-dir", bench.fresh()],
            "runs": ["runs", run],
            "report": ["report", run, "--output", "report.html"],
        }
        for name, arguments in commands.items():
            bench.report(f"{name}: {rows:,} rows", bench.streamrun(*arguments).seconds)
        program = f"import streamrun; streamrun.load({str(run)!r}).streams({str(table)!r}, ['prediction'])"
        bench.report(f"load(run).streams: {rows:,} rows", bench.python("-c", program).seconds)
