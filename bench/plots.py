"""The figure that the charts are drawn on."""

import math
from typing import Any

from matplotlib.figure import Figure


def panels(count: int, columns: int, width: float, height: float) -> tuple[Figure, Any]:
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, i + 1) for i in range(count)]
    for axis in axes:
        axis.title.set_parse_math(False)  # a user's $ is a dollar
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes
