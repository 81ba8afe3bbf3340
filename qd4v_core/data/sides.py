"""Which names of classes and keypoints say a side, so that a mirror changes what they mean."""

import re
from collections.abc import Iterable, Iterator

_OPPOSITES = (
    ("left", "right"),
    ("links", "rechts"),
    ("linke", "rechte"),
    ("linker", "rechter"),
    ("linkes", "rechtes"),
    ("gauche", "droite"),
    ("gauche", "droit"),
    ("izquierda", "derecha"),
    ("izquierdo", "derecho"),
    ("esquerda", "direita"),
    ("esquerdo", "direito"),
    ("sinistra", "destra"),
    ("sinistro", "destro"),
    ("sinister", "dexter"),
    ("左", "右"),
    ("왼", "오른"),
    ("лев", "прав"),
    ("port", "starboard"),
    ("west", "east"),
    ("counterclockwise", "clockwise"),
    ("anticlockwise", "clockwise"),
)
# These say a side even where the other side has no name, and so is background.
_ALONE = {"left", "right", "rechts", "gauche", "izquierda", "izquierdo", "derecha", "starboard"}
_SHORT = (("l", "r"), ("lt", "rt"), ("lh", "rh"), ("cw", "ccw"))


def has_sides(names: Iterable[str]) -> bool:
    """Whether a mirror would make any of these names wrong, as it does ``left hand``."""
    listed = list(names)
    partners = mirror_names(listed)
    return any(partners.get(name) != name for name in listed)


def mirror_names(names: Iterable[str]) -> dict[str, str]:
    """What each name becomes in a mirror: its partner, or itself if it says no side.

    A name that says a side and has no partner among `names` is left out.
    """
    words_of = {name: _words(name) for name in names}
    by_words = {words: name for name, words in words_of.items()}
    partners = {}
    for name, words in words_of.items():
        others = [by_words[other] for other in _reflections(words) if other in by_words]
        if others:
            partners[name] = others[0]
        elif not _ALONE.intersection(words):
            partners[name] = name
    return partners


def _reflections(words: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """The ways in which the other side of this name might be spelt."""
    swaps = [pair for a, b in (*_OPPOSITES, *_SHORT) for pair in ((a, b), (b, a))]
    for one, other in swaps:
        if one in words:
            swapped = {one: other, other: one}
            yield tuple(swapped.get(word, word) for word in words)
    # Within a word, as in ``lefthand``, ``lwrist`` and ``LV``.
    for place, word in enumerate(words):
        for one, other in swaps:
            if word.startswith(one):
                yield (*words[:place], other + word.removeprefix(one), *words[place + 1 :])
            elif one in word and (one, other) not in _SHORT and (other, one) not in _SHORT:
                yield (*words[:place], word.replace(one, other), *words[place + 1 :])


def _words(name: str) -> tuple[str, ...]:
    """``left_eye``, ``LeftEye`` and ``LEye`` each have two."""
    return tuple(x.lower() for x in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+", name))
