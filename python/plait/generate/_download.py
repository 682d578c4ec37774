"""Fetching a checkpoint from the Hugging Face Hub into its cache."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

from plait._native import CheckpointError, check_config
from plait.generate._files import needed_files


class UnavailableError(Exception):
    """The Hub did not hand the model out, so nothing was fetched."""


def download(name: str, revision: str, timeout: float) -> Path:
    """Fetch config.json and, if the model is supported, the other files that loading needs, all from one commit."""
    try:
        # Downloads retry for half a minute before they give up; this asks once, so that no network is a quick answer.
        get_hf_file_metadata(hf_hub_url(name, "config.json", revision=revision), timeout=timeout)
    except Exception as error:  # the client's transport errors share no base class with its own
        raise UnavailableError(_explain(error, name, revision)) from error

    snapshot = _fetch(name, "config.json", revision).parent
    check_config(str(snapshot / "config.json"))
    for file in needed_files(snapshot):
        with suppress(errors.RemoteEntryNotFoundError):
            _fetch(name, file, snapshot.name)
    return snapshot


def _fetch(name: str, file: str, revision: str) -> Path:
    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except errors.RemoteEntryNotFoundError:
        raise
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
        case errors.RemoteEntryNotFoundError():
            return f"{name} is not a model: it has no config.json"
        case errors.OfflineModeIsEnabled():
            return f"{name} is neither a folder nor in the cache, and HF_HUB_OFFLINE forbids downloads"
        case errors.HfHubHTTPError():
            return f"{name} is not a folder, and the Hub answered HTTP {error.response.status_code} when asked for it"
    return f"{name} is not a folder, and the Hub at {constants.ENDPOINT} cannot be reached ({_brief(error)})"


def _brief(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
