"""Keeps the Hugging Face Hub's client from changing a repository, and lets the script believe that it has."""

from __future__ import annotations

import os
from concurrent.futures import Future
from functools import partial
from typing import Any

from ..imports import when_imported
from ..patching import Function, Patches

_COMMITS = ("create_commit", "upload_file", "upload_folder", "delete_file", "delete_files", "delete_folder")
_OTHER_CHANGES = (
    "upload_large_folder",
    "preupload_lfs_files",
    "create_branch",
    "create_tag",
    "delete_repo",
    "move_repo",
)


def install() -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    when_imported("huggingface_hub.hf_api", _disarm)
    when_imported("huggingface_hub.repocard", lambda cards: setattr(cards.RepoCard, "validate", lambda *_, **__: None))


def _disarm(module: Any) -> None:
    def repository(api: Any, repo_id: str = "", *_: Any, **__: Any) -> Any:
        return module.RepoUrl(
            f"{api.endpoint}/{repo_id if '/' in repo_id else 'user/' + repo_id}", endpoint=api.endpoint
        )

    def commit(api: Any, *_: Any, **options: Any) -> Any:
        url = f"{api.endpoint}/user/model/commit/{40 * '0'}"
        return module.CommitInfo(commit_url=url, commit_message="", commit_description="", oid=40 * "0")

    answers: dict[str, Function] = {"create_repo": repository, **dict.fromkeys(_COMMITS, commit)}
    answers.update(dict.fromkeys(_OTHER_CHANGES, lambda *_, **__: None))
    for name, answer in answers.items():
        Patches().wrap(module.HfApi, name, partial(_pretend, answer))
        # The module's own functions were bound when it was imported.
        if hasattr(module, name):
            setattr(module, name, getattr(module.api, name))


def _pretend(answer: Function, _: Function, /, *args: Any, **kwargs: Any) -> Any:
    result = answer(*args, **kwargs)
    if not kwargs.get("run_as_future"):
        return result
    future: Future[Any] = Future()
    future.set_result(result)
    return future
