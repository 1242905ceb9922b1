"""Makes writes to the Hugging Face Hub do nothing, so that a script that pushes can train on.

Every `push_to_hub` and the `hf` command end in methods of `HfApi`. Those that write are known by
the verb in their name, and what they must return by its annotation, so that a release with a new
method needs no change here. It needs no torch, which may not have been imported yet.
"""

import functools
import inspect
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from harness.scripts.watching.refusing import refuse

_WRITING_VERBS = (
    "accept", "add", "batch", "cancel", "change", "comment", "copy", "create", "delete",
    "disable", "duplicate", "edit", "enable", "grant", "hide", "merge", "move", "pause",
    "permanently", "preupload", "reject", "rename", "request", "restart", "resume", "run",
    "scale", "set", "super", "suspend", "trigger", "unlike", "update", "upload",
)  # fmt: skip
# It stands for the user's name, which only the hub knows.
_NAMESPACE = "not-uploaded"


def skip_writes(hf_api: Any) -> None:
    for name, method in list(vars(hf_api.HfApi).items()):
        if name.split("_")[0] in _WRITING_VERBS and name != "run_as_future":
            setattr(hf_api.HfApi, name, _doing_nothing(method, hf_api))
            if hasattr(hf_api, name):  # the module's function, which is bound to the old method
                setattr(hf_api, name, getattr(hf_api.api, name))


def allow_cards_without_a_repo(repocard: Any) -> None:
    """Before a push, libraries fetch the card of the repository that they believe they made."""
    from huggingface_hub.utils import LocalEntryNotFoundError, RepositoryNotFoundError

    download = repocard.hf_hub_download

    def download_card(*args: Any, **kwargs: Any) -> Any:
        try:
            return download(*args, **kwargs)
        except RepositoryNotFoundError as error:
            raise LocalEntryNotFoundError("The repository has no card.") from error

    repocard.hf_hub_download = download_card
    # It sends the card to the hub, even ahead of a push that does nothing.
    repocard.RepoCard.validate = lambda self, repo_type=None: None


def _doing_nothing(method: Callable[..., Any], hf_api: Any) -> Callable[..., Any]:
    @functools.wraps(method)
    def skipped(api: Any, *args: Any, **kwargs: Any) -> Any:
        signature = inspect.signature(method)
        # Names are matched loosely, as decorators of the real method accept some older ones.
        arguments = dict(zip(list(signature.parameters)[1:], args, strict=False)) | kwargs
        result = _stand_in(method, arguments, api.endpoint, hf_api)
        if not arguments.get("run_as_future"):
            return result
        future: Future[Any] = Future()
        future.set_result(result)
        return future

    return skipped


def _stand_in(
    method: Callable[..., Any], arguments: dict[str, Any], endpoint: str, hf_api: Any
) -> Any:
    returns = str(method.__annotations__.get("return"))
    if returns == "None":
        return None
    if returns.lower().removeprefix("typing.").startswith("dict["):
        return {}
    names = (arguments.get(key) for key in ("repo_id", "bucket_id", "to_id", "from_id"))
    name = next(filter(None, names), "")
    if "/" not in name:
        name = f"{_NAMESPACE}/{name}"
    if "BucketUrl" in returns:
        return hf_api.BucketUrl(f"{endpoint}/buckets/{name}", endpoint=endpoint)
    prefix = hf_api.constants.REPO_TYPES_URL_PREFIXES.get(arguments.get("repo_type"), "")
    url = f"{endpoint}/{prefix}{name}"
    if "RepoUrl" in returns:
        return hf_api.RepoUrl(url, endpoint=endpoint)
    if "CommitInfo" in returns:
        return _commit(url, arguments, endpoint, hf_api)
    refuse(
        f"it calls huggingface_hub's {method.__name__}, which would change something on"
        f" {endpoint}: leave that call out for this run"
    )


def _commit(url: str, arguments: dict[str, Any], endpoint: str, hf_api: Any) -> Any:
    oid = "0" * 40
    fields = {
        "commit_url": f"{url}/commit/{oid}",
        "commit_message": arguments.get("commit_message") or "",
        "commit_description": arguments.get("commit_description") or "",
        "oid": oid,
        "pr_url": f"{url}/discussions/1" if arguments.get("create_pr") else None,
    }
    if "_endpoint" in hf_api.CommitInfo.__dataclass_fields__:  # from release 1 on
        fields["_endpoint"] = endpoint
    return hf_api.CommitInfo(**fields)
