import re
import shlex
import subprocess
import sys

import pyarrow.parquet

from tests.support import ROOT, read_csv


def test_the_tutorials_commands_run(project):
    commands = re.findall(r"^streamrun (.*)", (ROOT / "docs/tutorial.md").read_text(), re.MULTILINE)
    for command in commands:
        if command.startswith("sweep"):  # it forks, which a test process with threads should not
            subprocess.run([sys.executable, "-m", "streamrun", *shlex.split(command)], check=True)
        else:
            project.run(*shlex.split(command))
    assert project.scores("runs/first")["accuracy"] > 0.9
    assert pyarrow.parquet.read_table("predicted.parquet").num_rows == len(read_csv("digits.csv"))
    assert len(read_csv("runs/grid/summary.csv")) == 4
    assert "<svg" in (project.path / "report.html").read_text()


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text())]
    assert links and [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
