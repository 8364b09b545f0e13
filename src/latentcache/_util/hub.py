"""Asks the Hugging Face Hub which commit a branch or tag is at.

The Hub's library answers with the commit that it fetched earlier whenever a request fails, so that
an outdated copy would pass as current.
"""

import re
from urllib.parse import quote

from latentcache._util import text
from latentcache.errors import warn

_TEMPORARY_FAILURES = (429, 500, 502, 503, 504)


def current_commit(repository: str, repo_type: str, revision: str | None) -> str | None:
    """Return the commit of a "dataset" or a "model" at a revision, by default the main branch.

    The result is None in offline mode, and with a warning if there is no connection. If the Hub
    answers with an error that retrying does not cure, this raises the library's exception.
    """
    from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled

    try:
        return ask_for_commit(repository, repo_type, revision)
    except OfflineModeIsEnabled:
        return None
    except HfHubHTTPError:
        raise
    except Exception as error:  # The classes of network errors differ between the Hub's versions.
        warn(
            f"The Hugging Face Hub cannot be reached ({text.first_line(error)}), so any copy of "
            f"{repository} on this machine is used, and it may be out of date. To work offline "
            "without this warning, set HF_HUB_OFFLINE=1."
        )
        return None


def is_commit(revision: str | None) -> bool:
    """Return whether a revision is a commit's full hash, which never changes its meaning."""
    return bool(re.fullmatch("[0-9a-f]{40}", revision or ""))


def ask_for_commit(repository: str, repo_type: str, revision: str | None) -> str:
    """Return the commit as `current_commit` does, but raise the library's every exception."""
    from huggingface_hub import constants
    from huggingface_hub.errors import OfflineModeIsEnabled
    from huggingface_hub.utils import (  # type: ignore[attr-defined]
        build_hf_headers,
        hf_raise_for_status,
        http_backoff,
    )

    if is_commit(revision := revision or "main"):
        return revision
    if constants.HF_HUB_OFFLINE:
        raise OfflineModeIsEnabled("HF_HUB_OFFLINE is set")
    response = http_backoff(
        "GET",
        f"{constants.ENDPOINT}/api/{repo_type}s/{repository}/revision/{quote(revision, safe='')}",
        params={"expand": "sha"},
        headers=build_hf_headers(),
        timeout=constants.HF_HUB_ETAG_TIMEOUT,
        retry_on_exceptions=(),
        retry_on_status_codes=_TEMPORARY_FAILURES,
    )
    hf_raise_for_status(response)
    return str(response.json()["sha"])
