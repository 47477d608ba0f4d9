"""Write files that appear whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from .errors import UserError


@contextlib.contextmanager
def whole(path: Path) -> Iterator[Path]:
    """A draft with the same suffix, which takes the path's place if the block succeeds."""
    draft = path.with_name(f".draft-{os.getpid()}-{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        draft.replace(path)
    except OSError as error:
        raise UserError(f"Can't write {path} ({error.strerror}). Mend that, and run this again.") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write(path: Path, text: str) -> None:
    with whole(path) as draft:
        draft.write_text(text, "utf-8")
