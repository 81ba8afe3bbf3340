"""Loads a backbone that is given by a name of timm's or of the Hugging Face Hub."""

from functools import partial
from typing import Any

import timm

from qd4v_core.errors import InputError, did_you_mean, some
from qd4v_core.models import hub
from qd4v_core.models.ensemble import Ensemble, Preprocessing, Spec
from qd4v_core.models.families import family_of
from qd4v_core.models.licences import licence_named
from qd4v_core.models.repositories import read_repository
from qd4v_core.runs import ENSEMBLE
from qd4v_core.shrinking import is_out_of_memory


def require_name(name: str) -> None:
    """What can be told with no network."""
    repository = hub.repository_in(name)
    architecture = (repository or name).removeprefix("timm/").partition(".")[0]
    if _timm_name(name) or (repository and not timm.is_model(architecture)):
        return
    if not timm.is_model(architecture):
        hint = did_you_mean(name, timm.list_pretrained())
        raise InputError(
            f"The backbone '{name}' is neither a file nor a model of timm's.{hint} Pass a name "
            f"such as resnet18.a1_in1k or facebook/dinov2-small, or the {ENSEMBLE} that "
            "`qd4v pretrain` wrote."
        )
    if others := timm.list_pretrained(f"{architecture}.*"):
        raise InputError(
            f"timm has no weights called '{name}'.{did_you_mean(name, others)} For this "
            f"architecture it has {some(others, 6)}."
        )
    raise InputError(
        f"timm can build {architecture}, but has no pre-trained weights for it. Pass another name, "
        f"or read your own weights with `qd4v convert FILE --architecture {architecture}`."
    )


def load_named(name: str, output_stride: int) -> Ensemble:
    if own := _timm_name(name):
        return _from_timm_name(own, output_stride)
    repository = str(hub.repository_in(name))
    return read_repository(repository, partial(hub.fetch, repository), output_stride)


def from_timm(model: Any) -> Ensemble:
    """Split a timm model that was built by name, keeping its weights and preprocessing."""
    known = model.pretrained_cfg
    architecture = known["architecture"]
    origin = ".".join(filter(None, (architecture, known.get("tag"))))
    spec = Spec(
        architecture,
        model.num_classes,
        0,
        Preprocessing.from_timm(known),
        origin,
        arguments=family_of(architecture).arguments_for(known),
        licence=licence_named(known.get("license")),
    )
    return Ensemble(spec, model)


def _timm_name(name: str) -> str | None:
    """Of pre-trained weights that timm knows, also where it is written as their repository."""
    own = (hub.repository_in(name) or name).removeprefix("timm/")
    known = timm.list_pretrained()
    return own if own in known or own in {x.partition(".")[0] for x in known} else None


def _from_timm_name(name: str, output_stride: int) -> Ensemble:
    """The Hub is asked only for weights that are not cached, as it may be slow to answer."""
    family = family_of(name)
    repository = timm.get_pretrained_cfg(name).hf_hub_id
    cached = hub.cached(repository, hub.WEIGHTS[0]) if repository else None
    # `custom_load` is for the file at a model's first address, and not for the Hub's copy.
    overlay = {"file": str(cached), "custom_load": False} if cached else None
    arguments: dict[str, Any] = {} if family.can_branch else {"num_classes": 0}
    try:
        model = family.create(
            name, output_stride, pretrained=True, pretrained_cfg_overlay=overlay, **arguments
        )
    except Exception as error:  # the hub's client raises types of its own, and of its HTTP library
        if is_out_of_memory(error) or not cached:
            raise hub.not_fetched(repository or name, error) from None
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise InputError(
            f"The cached weights of '{name}' cannot be read ({cause}). Remove "
            f"{cached.resolve()}, and they will be downloaded again."
        ) from None
    return from_timm(model)
