"""Fetching a checkpoint from the Hugging Face Hub into its cache."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from huggingface_hub import constants, errors, get_repo_discussions, hf_hub_download, list_repo_commits, model_info

from plait._native import CheckpointError, check_config
from plait.generate._checkpoint.cache import record_absence
from plait.generate._checkpoint.files import ADAPTER, PREFERRED_TO_GGUF, TEMPLATE_FOLDER, TOOL_TEMPLATE, needed_files
from plait.generate._checkpoint.gguf_files import choose_gguf, gguf_models

_PICKLES = {"pytorch_model.bin", "pytorch_model.bin.index.json"}
_CONVERTER, _CONVERSION_TITLE = "SFconvertbot", "Adding `safetensors` variant of this model"


class UnavailableError(Exception):
    """The Hub did not hand the model out, so nothing was fetched."""


def download(name: str, revision: str, timeout: float, tag: str | None = None) -> Path:
    """Fetch config.json and, if the model is supported, the other files that loading needs, all from one commit.

    Of a model in GGUF, fetch and give only the file that `tag` picks.
    """
    listing = _list_files(name, revision, timeout)
    if tag or (gguf_models(listing) and listing.isdisjoint(PREFERRED_TO_GGUF)):
        return _download_gguf(name, revision, tag, listing)
    if "config.json" in listing:
        snapshot = _fetch(name, "config.json", revision).parent
        check_config(str(snapshot / "config.json"))
    elif ADAPTER in listing:
        snapshot = _fetch(name, ADAPTER, revision).parent
    else:
        raise CheckpointError(f"{name} is not a model: it has no config.json")
    is_only_pickled = listing & _PICKLES and not any(file.endswith(".safetensors") for file in listing)
    if is_only_pickled and (converted := _converted_revision(name, snapshot.name)):
        raise CheckpointError(
            f"{name} has its weights only as pytorch_model.bin, which Plait does not read. "
            f"The Hub has converted them to safetensors: use the revision {converted} (--revision {converted})"
        )
    for file in sorted(listing - {TOOL_TEMPLATE}):  # only the listing knows the names of the other templates
        if file == f"{TEMPLATE_FOLDER}/{PurePosixPath(file).stem}.jinja":
            _fetch(name, file, snapshot.name)
    for file in needed_files(snapshot):
        if file in listing:
            _fetch(name, file, snapshot.name)
        elif "/" not in file or file == TOOL_TEMPLATE:  # a shard's name comes from the model, and could lead anywhere
            record_absence(snapshot, file)
    return snapshot


def download_matching(name: str, commit: str, patterns: Collection[str]) -> None:
    """Fetch the files in a repository's top folder that match any pattern."""
    for file in sorted(_list_files(name, commit, timeout=10)):
        if "/" not in file and any(fnmatchcase(file, pattern) for pattern in patterns):
            _fetch(name, file, commit)


def _download_gguf(name: str, revision: str, tag: str | None, listing: set[str]) -> Path:
    first, *others = parts = choose_gguf(gguf_models(listing), name, tag)
    if missing := [part for part in parts if part not in listing]:
        raise CheckpointError(f"{name} lacks {missing[0]}, a part of its model")
    file = _fetch(name, first, revision)
    snapshot = file.parents[first.count("/")]
    for part in others:
        _fetch(name, part, snapshot.name)
    for absent in set(PREFERRED_TO_GGUF) - listing:
        record_absence(snapshot, absent)
    return file


def _list_files(name: str, revision: str, timeout: float) -> set[str]:
    """Asking for each file instead would not do: mirrors answer for a missing one as for a forbidden one.

    Unlike a download this does not retry, so having no network is a quick answer.
    """
    try:
        return {file.rfilename for file in model_info(name, revision=revision, timeout=timeout).siblings or []}
    except Exception as error:  # the client's transport errors share no base class with its own
        raise UnavailableError(_explain(error, name, revision)) from error


def _converted_revision(name: str, commit: str) -> str | None:
    """The pull request in which the Hub's own converter added safetensors to this very commit.

    Anyone may open one with that title, and with other weights.
    """
    try:
        for request in get_repo_discussions(
            name, author=_CONVERTER, discussion_type="pull_request", discussion_status="open"
        ):
            if (request.author, request.title) == (_CONVERTER, _CONVERSION_TITLE):
                history = list_repo_commits(name, revision=request.git_reference)
                if [each.commit_id for each in history[1:2]] == [commit]:
                    return request.git_reference
    except Exception:  # mirrors have no discussions, and then the error says how to convert the weights
        return None
    return None


def _fetch(name: str, file: str, revision: str) -> Path:
    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except errors.GatedRepoError as error:
        raise CheckpointError(_explain(error, name, revision)) from error
    except Exception as error:
        raise CheckpointError(f"partial download of {name}: {file} did not arrive ({_brief(error)})") from error


def _explain(error: Exception, name: str, revision: str) -> str:
    match error:
        case errors.GatedRepoError():
            return f"{name} is a gated model: ask for access at {constants.ENDPOINT}/{name}, then run `hf auth login`"
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return f"model not found: {name} is neither a folder nor on the Hub (if it is private, run `hf auth login`)"
        case errors.RevisionNotFoundError():
            return f"{name} has no revision {revision}"
        case errors.OfflineModeIsEnabled():
            return f"{name} is neither a folder nor in the cache, and HF_HUB_OFFLINE forbids downloads"
        case errors.HfHubHTTPError() if error.response.status_code in (403, 404):
            return f"model not found: {name} is not a folder, and the Hub answers HTTP {error.response.status_code}"
        case errors.HfHubHTTPError():
            return f"{name} is not a folder, and the Hub answered HTTP {error.response.status_code} when asked for it"
    return f"{name} is not a folder, and the Hub at {constants.ENDPOINT} cannot be reached ({_brief(error)})"


def _brief(error: Exception) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__  # the wrapper blames the connection, whatever happened
    return str(error).strip().partition("\n")[0] or type(error).__name__
