"""What the formats other than JSON share: the names that they can hold, and building XML."""

import re
from collections.abc import Iterable
from xml.etree import ElementTree

from qd4v_core.errors import raise_problems

_NOT_TEXT = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


def require_text(names: Iterable[str], key: str) -> None:
    """JSON can spell any name. XML and lists with a name on each line cannot."""
    raise_problems(
        f"--format {key} cannot hold these names, which have a control character or are not "
        "UTF-8. Rename them, or pass --format coco:",
        [ascii(name) for name in names if _NOT_TEXT.search(name)],
    )


def add(parent: ElementTree.Element, tag: str, **texts: object) -> ElementTree.Element:
    """A child, which has a child of its own for each of `texts`."""
    child = ElementTree.SubElement(parent, tag)
    for name, text in texts.items():
        ElementTree.SubElement(child, name).text = str(text)
    return child


def as_xml(element: ElementTree.Element) -> str:
    ElementTree.indent(element)
    return ElementTree.tostring(element, "unicode") + "\n"
