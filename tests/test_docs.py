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


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_to_a_file_and_a_heading_that_exist():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!https?:)([^)\s]+)", prose_of(page))]
    broken = []
    for page, link in links:
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{page.name}: {link}")
    assert any("#" in link for _, link in links)
    assert broken == []
