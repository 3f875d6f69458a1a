"""Fetches a model's files from the Hugging Face hub into its cache, or finds them there."""

import contextlib
import re
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from camshaft.errors import ModelError

_LISTING_SECONDS, _FIRST_LISTING_SECONDS = 5.0, 60.0  # later ones have a cached copy to go by
_COMMIT = re.compile("[0-9a-f]{40}")


class HubRepository:
    """One commit of a model. The cached commit is preferred, so a model never updates by itself.

    Other programs share the cache, and may have left only some of a model's files in it. The cache
    also has a place to note files that a commit doesn't have. A file that is neither cached nor
    noted there is *unknown*, and only then is the network used.
    """

    def __init__(
        self, name: str, revision: str | None, cache_dir: str | None, token: str | bool | None
    ) -> None:
        self._name, self._revision, self._token = name, revision, token
        self._cache_dir = Path(cache_dir).expanduser() if cache_dir else None
        self.is_reachable = True  # as far as is known
        self.sizes: dict[str, int] = {}  # of the files, once they have been listed

    def open(self, files: Sequence[str]) -> Path:
        """Returns the commit's folder, with those of `files` that exist and could be had."""
        from huggingface_hub import errors, snapshot_download

        with self._explaining_errors():
            try:
                cached = snapshot_download(
                    self._name,
                    revision=self._revision,
                    cache_dir=self._cache_dir,
                    allow_patterns=[],
                    local_files_only=True,
                )
                self._folder = Path(cached)
            except errors.EntryNotFoundError:
                self._folder = self._add_to_cache(
                    self._list(self._revision, _FIRST_LISTING_SECONDS)
                )
        self.look_for(files)
        return self._folder

    def fetch(self, files: Sequence[str]) -> None:
        """Those that exist. One by one, since some mirrors can't list a commit's whole tree."""
        from huggingface_hub import errors, hf_hub_download

        for file in files:
            if not (self._folder / file).is_file():
                with (
                    self._explaining_errors(),
                    contextlib.suppress(errors.RemoteEntryNotFoundError),
                ):
                    hf_hub_download(
                        self._name,
                        file,
                        revision=self._folder.name,
                        cache_dir=self._cache_dir,
                        token=self._token,
                    )

    def list_files(self) -> list[str] | None:
        """None if the hub can't be reached."""
        try:
            if not self.sizes:
                self._list(self._folder.name, _LISTING_SECONDS)
        except Exception:  # the HTTP library's own errors come through too
            self.is_reachable = False
            return None
        return list(self.sizes)

    def unknown_among(self, files: Sequence[str]) -> list[str]:
        places = self._folder, self._absence_notes
        return [file for file in files if not any((place / file).is_file() for place in places)]

    @property
    def _absence_notes(self) -> Path:
        return self._folder.parent.parent / ".no_exist" / self._folder.name

    def look_for(self, files: Sequence[str]) -> None:
        """Fetch each unknown file or note its absence. Without the hub, they stay unknown."""
        if not (files := self.unknown_among(files)) or (listed := self.list_files()) is None:
            return
        self.fetch([file for file in files if file in listed])
        for note in (self._absence_notes / file for file in files if file not in listed):
            with contextlib.suppress(OSError):  # the cache may be read-only
                note.parent.mkdir(parents=True, exist_ok=True)
                note.touch()

    def _list(self, revision: str | None, seconds: float) -> str:
        """Fills in `sizes`, and returns the revision's commit."""
        from huggingface_hub import HfApi

        info = HfApi(token=self._token).model_info(
            self._name, revision=revision or "main", timeout=seconds, files_metadata=True
        )
        self.sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        return str(info.sha)

    def _add_to_cache(self, commit: str) -> Path:
        """Makes the commit's folder and the revision's pointer to it, in the cache's own layout."""
        from huggingface_hub.constants import HF_HUB_CACHE

        if not _COMMIT.fullmatch(commit):  # it becomes a path
            raise ValueError(f"The hub gave {commit!r} as its commit.")
        root = Path(self._cache_dir or HF_HUB_CACHE, "models--" + self._name.replace("/", "--"))
        (folder := root / "snapshots" / commit).mkdir(parents=True, exist_ok=True)
        if self._revision != commit:
            pointer = root / "refs" / (self._revision or "main")
            pointer.parent.mkdir(parents=True, exist_ok=True)
            (draft := root / f"ref-{uuid.uuid4().hex}").write_text(commit)
            draft.replace(pointer)  # another process may be reading it
        return folder

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.HFValidationError:
            problem = "is neither a folder nor a name of the form owner/model. Check the path."
        except errors.GatedRepoError:
            problem = "is gated. Accept its terms on huggingface.co, then run `hf auth login`."
        except errors.RevisionNotFoundError:
            problem = f"has no revision {self._revision!r}."
        except errors.RepositoryNotFoundError:
            problem = (
                "is neither a folder nor a model on huggingface.co. Check the spelling; for a "
                "private model, run `hf auth login`."
            )
        except Exception as error:  # the HTTP library's own errors come through too
            cause = str(error).strip().partition("\n")[0]
            problem = (
                "is not a folder, is not in the cache, and could not be downloaded. Check the "
                f"name, the connection and HF_HUB_OFFLINE. ({cause})"
            )
        else:
            return
        raise ModelError(f"{self._name!r} {problem}")
