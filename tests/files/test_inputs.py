import gzip
import hashlib
import io
import os
import tarfile
import threading
import zipfile
from contextlib import nullcontext, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import pyarrow as pa
import pyarrow.parquet
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from streamrun.errors import Mistake
from streamrun.files import archives, progress
from streamrun.files.fingerprints import fingerprint
from streamrun.files.paths import expand
from tests.support import table_text


def config(project, train, **more):
    return project.write("config.yaml", yaml.safe_dump({"data": {"table": {"train": train, **more}}}))


def cells(project, train, **more):
    return [row["x"] for row in project.streams(config(project, train, **more), "x", "--split", "train")]


def zipped(members):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return stream.getvalue()


def tarred(members, kind=tarfile.REGTYPE):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w:gz") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size, info.type, info.linkname = len(content), kind, "other"
            archive.addfile(info, io.BytesIO(content))
    return stream.getvalue()


@pytest.fixture
def server(monkeypatch):
    """Serves `files` on the loopback address, and notes each request. A path that starts with /short stops early."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            http.requests.append(self.path)
            if (content := http.files.get(self.path)) is None:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(len(content) + 9 * self.path.startswith("/short")))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    def offer(path, content):
        http.files[path] = content
        return f"http://127.0.0.1:{http.server_port}{path}#sha256={hashlib.sha256(content).hexdigest()}"

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        http.files, http.requests, http.offer = {}, [], offer
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        yield http
        http.shutdown()


def test_shards_and_globs_come_in_a_fixed_order(project):
    for index in (2, 0, 1):
        project.write(f"set [a]/part-0000{index}-of-00003.csv", f"x\n{index}\n")
        project.write(f"set [a]/bare-0000{index}-of-00003", f"x\n{index}\n")
    for name in ("part@3.csv", "part-*.csv", "**/p*"):
        assert cells(project, f"set [a]/{name}") == ["0", "1", "2"]
    assert cells(project, "set [a]/bare@3", format="csv") == ["0", "1", "2"]
    (project.path / "set [a]/part-00001-of-00003.csv").unlink()
    assert "part-00001-of-00003.csv is missing" in project.refused("validate", config(project, "set [a]/part@3.csv"))
    assert "set [a]/*.csv" in project.refused("validate", config(project, "set [a]", format="csv"))


def test_a_shard_with_only_a_header_is_noted_and_an_empty_one_refused(project):
    for name, text in {"a": "x\n", "b": "x\n1\n", "c": "x\n", "d": "x\nbad\n"}.items():
        project.write(f"{name}.csv", text)
    assert cells(project, "*.csv") == ["1", "bad"]
    assert "c.csv holds no rows" in project.run("validate", "config.yaml").stdout
    assert "d.csv:2 " in project.refused("validate", "config.yaml", "pipeline.n={type: numbers, inputs: x}")
    project.write("c.csv", "")
    assert "c.csv  holds no rows" in project.refused("validate", "config.yaml")


def test_rows_do_not_reach_two_splits_in_silence(project):
    for name in ("a", "test"):
        project.write(f"{name}.csv", "x,part\n1,fit\n2,held\n")
    assert "names a.csv twice" in project.refused("validate", config(project, ["a.csv", "*.csv"]))
    assert "test.csv is in both train and test" in project.refused(
        "validate", config(project, "*.csv", test="test.csv")
    )
    assert "2 rows of a.csv are in both" in project.run("validate", config(project, "a.csv", test="a.csv")).stdout
    train, test = ({"files": files, "where": {"part": part}} for files, part in [("*.csv", "fit"), ("a.csv", "held")])
    assert "both" not in project.run("validate", config(project, train, test=test)).stdout


def test_files_may_differ_in_column_order_and_type(project):
    for name, columns in {
        "a": {"x": [1], "y": ["u"]},
        "b": {"y": [None], "x": [2.5]},
        "c": {"x": [[1]], "y": [1]},
    }.items():
        pyarrow.parquet.write_table(pa.table(columns), project.path / f"{name}.parquet")
    assert cells(project, "[ab].parquet") == [1, 2.5]
    assert "c.parquet  column 'x' holds" in project.refused("validate", config(project, "*.parquet"))


def test_standard_input(project):
    run, text = project.train(project.classifier()), table_text(7, seed=5)
    piped = project.run("export-streams", run, "--data", "-", "-o", "-", stdin=text).stdout
    assert piped == project.run("export-streams", run, "--data", project.write("new.csv", text), "-o", "-").stdout
    assert len(piped.splitlines()) == 8
    bad = project.run("export-streams", run, "--data", "-", stdin=text + "x,1,red,yes,1\n", status=2)
    assert "standard input:9" in bad.stderr
    assert "standard input is empty" in project.refused("export-streams", run, "--data", "-")

    assert "Set 'format'" in project.refused("validate", "config.yaml", "data.table.train=-")
    overrides = ["data.table.train=-", "data.table.format=csv"]
    project.run("train", "config.yaml", *overrides, "--run-dir", "piped", stdin=table_text())
    assert (
        project.run("test", "piped", "--json", stdin=table_text()).stdout == project.run("test", run, "--json").stdout
    )


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe(project):
    os.mkfifo(pipe := project.path / "pipe.csv")
    threading.Thread(target=pipe.write_text, args=["x\n4\n"], daemon=True).start()
    assert cells(project, "pipe.csv") == ["4"]


@pytest.mark.parametrize(("name", "pack"), [("set.zip", zipped), ("set.tar.gz", tarred)])
def test_a_path_goes_on_inside_an_archive(project, name, pack):
    project.write(name, pack({"set/a.csv": b"x\n1\n", "set/b.csv": b"x\n2\n", "set/images/1.png": b"pixels"}))
    assert cells(project, f"{name}/set/*.csv") == ["1", "2"]
    assert (expand(str(project.path / name / "set/a.csv"))[0].parent / "images/1.png").read_bytes() == b"pixels"
    assert "Choose from: set" in project.refused("validate", config(project, f"{name}/b.csv"))
    assert "holds 3 files" in project.refused("validate", config(project, name))
    project.write(name, pack({"only.csv": b"x\n3\n"}))
    assert cells(project, name) == ["3"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.zip", zipped({"../../out.csv": b"x"}), "outside its folder"),
        ("a.zip", zipped({"..\\out.csv": b"x"}), "outside its folder"),
        ("a.tar.gz", tarred({"in/../../out.csv": b"x"}), "outside its folder"),
        ("a.tar.gz", tarred({"link": b""}, tarfile.SYMTYPE), "a link"),
        ("a.zip", zipped({"zeros": bytes(2_000_000)}), "would grow past 1 MB"),
        ("a.tar.gz", tarred({f"{n}": b"" for n in range(300)}), "would grow past 1 MB"),
        ("a.zip", zipped({"d/" * 70 + "x": b""}), "nests"),
        ("a.zip", zipped({"x": b"", "x/y": b""}), "damaged"),
        ("a.tar.gz", tarred({"name": bytes(2**21)}, tarfile.GNUTYPE_LONGNAME), "impossible size"),
        ("a.zip", b"not an archive", "damaged"),
        ("a.tar.gz", tarred({"a.csv": table_text().encode()})[:-200], "damaged"),
        ("a.tar.gz", tarred({"a.csv": table_text().encode()})[:-8] + bytes(8), "damaged"),
        ("a.tar.gz", gzip.compress(b"x\n1\n", mtime=0), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsafe_and_damaged_archives_are_refused(project, monkeypatch, name, content, message):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 1_000_000)
    project.write(name, content)
    assert message in project.refused("validate", config(project, f"{name}/a.csv"))
    assert {file.name for file in project.path.rglob("*") if file.is_file()} == {name, "config.yaml"}


@pytest.mark.parametrize(("name", "pack"), [("set.zip", zipped), ("set.tar.gz", tarred)])
@given(changes=st.lists(st.tuples(st.floats(0, 0.999), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_mangled_archive_gives_its_content_or_a_mistake(project, name, pack, changes):
    content = bytearray(pack({"a.csv": b"x\n1\n"}))
    for place, byte in changes:
        content[int(place * len(content))] = byte
    with suppress(Mistake):
        assert expand(str(project.write(name, bytes(content)) / "a.csv"))[0].read_bytes() == b"x\n1\n"


def test_an_absolute_name_in_an_archive_is_refused(project):
    project.write("a.tar.gz", tarred({str(project.path / "out.csv"): b"x"}))
    assert "outside its folder" in project.refused("validate", config(project, "a.tar.gz/a.csv"))
    assert not (project.path / "out.csv").exists()


def test_a_url_is_downloaded_once_and_saved_with_its_hash(project, server):
    name = server.offer("/sets/table%20v1.zip?raw=1", zipped({"in/table.csv": table_text(), "README": "text"}))
    url, sha256 = name.split("#sha256=")
    address = f"data.table.train={{url: '{url}', sha256: {sha256}, path: in/table.csv}}"
    assert "Downloading table v1.zip" in project.run("validate", project.classifier(), address).stderr
    run = project.train("config.yaml", address)
    assert yaml.safe_load((run / "config.yaml").read_text())["data"]["table"]["train"]["files"] == [
        f"{name}/in/table.csv"
    ]
    assert project.scores(project.train(run / "config.yaml")) == project.scores(project.train("config.yaml"))
    assert "data-table.csv" in project.run("export-streams", run, "--data", f"{name}/in/table.csv").stdout
    assert len(server.requests) == 1


def test_a_download_reports_its_progress(project, server):
    heard = []
    with progress.watched_by(lambda title, total: heard.append(total) or nullcontext(heard.append)):
        (file,) = expand(server.offer("/big.csv", bytes(600_000)))
    assert heard[0] == sum(heard[1:]) == file.stat().st_size == 600_000
    assert len(heard) > 2


def test_a_bad_download_leaves_nothing(project, server):
    name = server.offer("/a.csv", b"x\n1\n")
    server.files["/a.csv"] = b"x\n2\n"
    for bad, message in [
        (name, hashlib.sha256(b"x\n2\n").hexdigest()),
        (name.replace("a.csv", "b.csv"), "404"),
        (server.offer("/short.csv", b"x\n1\n"), "9 bytes before the end"),
        (name.partition("#")[0], "needs its file's sha256"),
        (name.replace("http", "ftp"), "only http and https"),
    ]:
        assert message in project.refused("validate", config(project, bad))
    assert not [file for file in (project.path / "cache").rglob("*") if file.is_file()]


def test_a_folders_fingerprint_covers_names_and_content(project):
    first, folder = project.write("pets/cat/1.png", b"a"), project.path / "pets"
    seen = [fingerprint(folder)]
    for change in (
        lambda: first.write_bytes(b"b"),
        lambda: first.rename(folder / "1.png"),
        lambda: first.write_bytes(b""),
    ):
        change()
        seen.append(fingerprint(folder))
    project.write("pets/.DS_Store", b"")
    assert len(set(seen)) == 4
    assert fingerprint(folder.rename(project.path / "moved")) == seen[-1]
    with pytest.raises(Mistake, match="Did you mean 'moved'"):
        expand(str(project.path / "movd"))
