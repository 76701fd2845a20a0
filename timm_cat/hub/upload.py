"""Uploading a Hub folder."""

import os
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi

from .folder import FILES


def push_folder(folder: str | os.PathLike[str], repo_id: str, public: bool = False, force: bool = False) -> str:
    """Uploads what `save_model` wrote, and nothing else in the folder, as one commit. Returns the repository's URL.

    A new repository is private unless `public` is set; an existing one keeps its visibility.
    """
    additions = [CommitOperationAdd(name, Path(folder, name)) for name in FILES]
    api = HfApi(library_name="timm-cat")
    repo = api.create_repo(repo_id, private=not public, exist_ok=True)
    if not force and (taken := [name for name in FILES if api.file_exists(repo.repo_id, name)]):
        raise FileExistsError(f"{repo.repo_id} already has {', '.join(taken)}. Pass --force (force=True) to replace")
    api.create_commit(repo.repo_id, additions, commit_message="Add model")
    return str(repo)
