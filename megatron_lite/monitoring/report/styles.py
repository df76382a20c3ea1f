"""Colours and dashes that tell many lines apart, also in print."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

# Okabe and Ito's palette for colour-blind readers, less its yellow, and then three more.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f5fc4", "#333333", "#8c613c", "#9aa31c")
DASHES: tuple[tuple[float, ...], ...] = ((), (4, 1.5), (1, 1.2), (5, 1.2, 1, 1.2))


class Style(NamedTuple):
    colour: str
    dashes: tuple[float, ...] = ()


def styles_for(settings: Sequence[Mapping[str, Any]]) -> list[Style]:
    """In a grid the first key gives the colour, and the others the shade and the dashes."""
    first_keys = [repr(list(each.items())[:1]) if each else str(index) for index, each in enumerate(settings)]
    other_keys = [repr(list(each.items())[1:]) if len(each) > 1 else None for each in settings]
    hues, shades = list(dict.fromkeys(first_keys)), list(dict.fromkeys(filter(None, other_keys)))
    if len(hues) > len(COLOURS) or len(shades) > 2 * len(DASHES) or len(shades) == len(settings):
        places = (divmod(index, len(COLOURS)) for index in range(len(settings)))
        return [Style(COLOURS[colour], DASHES[turn % len(DASHES)]) for turn, colour in places]
    styles = []
    for first, others in zip(first_keys, other_keys, strict=True):
        colour, shade = COLOURS[hues.index(first)], shades.index(others) if others else 0
        if others and len(shades) > 2:
            colour = _shaded(colour, shade / (len(shades) - 1))
        styles.append(Style(colour, DASHES[shade % len(DASHES)]))
    return styles


def _shaded(colour: str, darkness: float) -> str:
    """From lighter at 0 to darker at 1."""
    channels = (np.interp(darkness, (0, 0.5, 1), (90 + 0.65 * c, c, 0.6 * c)) for c in bytes.fromhex(colour[1:]))
    return "#" + bytes(map(int, channels)).hex()
