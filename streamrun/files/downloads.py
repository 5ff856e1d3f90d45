"""Files named by a URL and a sha256, fetched into the cache once."""

import hashlib
import re
from collections.abc import Generator
from contextlib import closing
from functools import partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

import streamrun
from streamrun.errors import Mistake
from streamrun.files import cache, progress

TIMEOUT_SECONDS = 60

_NAME = re.compile(r"(https?://[^#]+)#sha256=([0-9a-f]{64})(?:/(.*))?", re.IGNORECASE)


def is_url(name: str) -> bool:
    return bool(re.match(r"[a-zA-Z][a-zA-Z0-9]+://", name))


def parse(name: str) -> tuple[str, str, str]:
    """The address, its sha256, and the path inside it if it is an archive."""
    if not name.lower().startswith(("http://", "https://")):
        raise Mistake(f"only http and https addresses can be downloaded, not {name}")
    match = _NAME.fullmatch(name)
    if not match:
        raise Mistake(
            "a URL needs its file's sha256, so that the data cannot change unnoticed: "
            f"write {name.partition('#')[0]}#sha256= and the 64 digits that sha256sum prints."
        )
    return match[1], match[2].lower(), match[3] or ""


def file_name(url: str) -> str:
    """The last part of the address, which readers take the extension from."""
    name = unquote(urlsplit(url).path).rpartition("/")[2]
    return re.sub(r"[^\w.+@ -]", "_", name).lstrip(".")[-120:] or "download"


def downloaded(url: str, sha256: str) -> Path:
    name = file_name(url)
    return cache.entry("downloads", cache.key_of(sha256, name), partial(_download, url, sha256)) / name


def _download(url: str, sha256: str, entry: Path) -> None:
    digest = hashlib.sha256()
    with (entry / file_name(url)).open("wb") as stream, closing(_blocks(url)) as blocks:
        for block in blocks:
            digest.update(block)
            stream.write(block)
    if digest.hexdigest() != sha256:
        raise Mistake(f"{url} has the sha256 {digest.hexdigest()}, and the config expects {sha256}. Nothing was kept.")


def _blocks(url: str) -> Generator[bytes, None, None]:
    import http.client
    import urllib.error
    import urllib.request

    try:
        request = urllib.request.Request(url, headers={"User-Agent": f"streamrun/{streamrun.__version__}"})
        with (
            urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response,
            progress.task(f"Downloading {file_name(url)}", response.length) as advance,
        ):
            while block := response.read(2**18):
                advance(len(block))
                yield block
            if response.length:
                raise Mistake(f"cannot download {url}: the server stopped {response.length:,} bytes before the end.")
    except (OSError, http.client.HTTPException, ValueError) as error:
        reason: object = error
        if isinstance(error, urllib.error.URLError) and not isinstance(error, urllib.error.HTTPError):
            reason = error.reason
        raise Mistake(f"cannot download {url}: {reason}.") from None
