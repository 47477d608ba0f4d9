"""The figure that the charts are drawn on."""

import io
import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from . import files


def panels(count: int, columns: int, width: float, height: float) -> tuple[Figure, Any]:
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, i + 1) for i in range(count)]
    for axis in axes:
        axis.title.set_parse_math(False)  # a user's $ is a dollar
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def save(figure: Figure, path: Path, **options: Any) -> None:
    content = io.BytesIO()  # matplotlib's writers garble the error of a full disk
    figure.savefig(content, format=path.suffix[1:], bbox_inches="tight", **options)
    with files.whole(path) as draft:
        draft.write_bytes(content.getvalue())
