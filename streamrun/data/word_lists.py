"""Files that list words: vocabularies and stop words."""

from pathlib import Path

from streamrun.errors import Mistake


def read_words(path: Path) -> list[str]:
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise Mistake(f"{path} cannot be read: {error}") from None
    return [word for line in lines if (word := line.strip())]
