"""Fetches a model's files from the Hugging Face Hub, and says why that failed if it did."""

import errno
import re
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, LocalEntryNotFoundError

from qd4v_core.errors import InputError
from qd4v_core.runs import ENSEMBLE
from qd4v_core.shrinking import is_out_of_memory

CONFIG = "config.json"
WEIGHTS = ("model.safetensors", "pytorch_model.bin")
CARD = "README.md"
PREPROCESSOR = "preprocessor_config.json"

_PREFIX = re.compile(r"hf[-_]hub:")
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def repository_in(name: str) -> str | None:
    """The ``owner/model`` that a name stands for. One that starts with a folder here is a path."""
    if prefix := _PREFIX.match(name):
        return name[prefix.end() :]
    is_path = not _REPOSITORY.fullmatch(name) or Path(name).parent.exists()
    return None if is_path else name


def cached(repository: str, file: str) -> Path | None:
    found = try_to_load_from_cache(repository, file)
    return Path(found) if isinstance(found, str) else None


def fetch(repository: str, file: str) -> Path | None:
    """None if the model has no such file. The Hub is not asked about what its cache knows, as it
    may be slow to answer.
    """
    if not _REPOSITORY.fullmatch(repository):
        raise InputError(
            f"'{repository}' is not the name of a model on the Hugging Face Hub. Write it as in "
            "hf-hub:timm/resnet18.a1_in1k."
        )
    known = try_to_load_from_cache(repository, file)
    if known is not None:
        return Path(known) if isinstance(known, str) else None
    try:
        return Path(hf_hub_download(repository, file))
    except Exception as error:  # the client raises types of its own, and of its HTTP library
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            return None
        raise not_fetched(repository, error) from None


def not_fetched(repository: str, error: Exception) -> Exception:
    """The client wraps what went wrong in errors of its own, so the cause is looked for in all."""
    if is_out_of_memory(error):
        return error
    causes = list(_causes(error))
    statuses = {getattr(getattr(x, "response", None), "status_code", None) for x in causes}
    if any(isinstance(x, GatedRepoError) for x in causes):
        return InputError(
            f"The weights of '{repository}' are given only to those who accept their terms. Accept "
            f"them at https://huggingface.co/{repository}, and log in with `hf auth login`."
        )
    if any(isinstance(x, OSError) and x.errno in (errno.ENOSPC, errno.EDQUOT) for x in causes):
        return InputError(
            f"The weights of '{repository}' do not fit on the disk. Make room, or set HF_HOME to a "
            "folder on another disk."
        )
    if refusals := [x for x in (401, 403, 404) if x in statuses]:
        return InputError(
            f"'{repository}' does not exist here, and the Hugging Face Hub has no such model or "
            f"will not give it (status {refusals[0]}). Check the name. For a private model, log "
            "in with `hf auth login`."
        )
    cause = str(causes[-1]).strip().partition("\n")[0] or type(causes[-1]).__name__
    return InputError(
        f"The weights of '{repository}' are not cached and could not be downloaded ({cause}). "
        f"Connect to the network, or pass a local {ENSEMBLE} or state dict as --backbone."
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
