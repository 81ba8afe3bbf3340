"""What the licence of some weights allows, as far as its name says."""

import re
from collections.abc import Mapping

from qd4v_core.progress import log, warnings_so_far

Licences = Mapping[str, str | None]  # by the name of the weights; None where it is not known

_FREE = re.compile(r"apache-2\.0|mit|bsd(-.*)?|cc0-1\.0|cc-by(-sa)?-\d\.\d|unlicense")
# The last two are research licences whose names do not say so.
_NOT_COMMERCIAL = re.compile(r"(^|-)nc(-|$)|non-?commercial|research|^apple-amlr$|^seer-license$")


def licence_named(name: object) -> str | None:
    """From timm's config or a model card, which may list several."""
    if isinstance(name, list):
        name = " and ".join(map(str, name))
    return str(name).lower() if name and name != "unknown" else None


def bars_commercial_use(licence: str | None) -> bool:
    return any(_NOT_COMMERCIAL.search(part) for part in (licence or "").split(" and "))


def say_licences(licences: Licences) -> None:
    """Nothing is said of a licence that is plainly free, or that is not known."""
    for name, licence in licences.items():
        if bars_commercial_use(licence):
            warning = (
                f"The weights of {name} are under the licence {licence}, which bars commercial "
                "use. To ship a model, train it on another backbone."
            )
            if warning not in warnings_so_far():
                log.warning(warning)
        elif licence and not _FREE.fullmatch(licence):
            log.info(
                f"The weights of {name} are under the licence {licence}. Read its terms before "
                "you ship a model that is made from them."
            )
