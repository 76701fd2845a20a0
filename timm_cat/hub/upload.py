"""Uploading a Hub folder."""

import os
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, ModelCard

from .folder import CARD, FILES


def push_folder(folder: str | os.PathLike[str], repo_id: str, public: bool = False, force: bool = False) -> str:
    """Uploads what `save_model` wrote, and nothing else in the folder, as one commit. Returns the repository's URL.

    A new repository is private unless `public` is set; an existing one keeps its visibility, and if that is
    public, `public` must say so.
    """
    additions = [CommitOperationAdd(name, Path(folder, name)) for name in FILES]
    api = HfApi(library_name="timm-cat")
    ModelCard.load(Path(folder, CARD)).validate()  # A refused licence must leave no empty repository behind.
    repo = api.create_repo(repo_id, private=not public, exist_ok=True)
    if not public and not api.model_info(repo.repo_id).private:
        raise PermissionError(f"{repo.repo_id} is public. Pass --public (public=True) to publish the model there")
    if not force and (taken := [name for name in FILES if api.file_exists(repo.repo_id, name)]):
        raise FileExistsError(f"{repo.repo_id} already has {', '.join(taken)}. Pass --force (force=True) to replace")
    api.create_commit(repo.repo_id, additions, commit_message="Add model")
    return str(repo)
