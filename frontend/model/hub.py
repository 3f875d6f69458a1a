"""Fetches a model's files from the Hugging Face hub into its cache, or finds them there."""

import contextlib
import io
import os
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from camshaft.errors import ModelError

_FIRST_LISTING_SECONDS = 60.0
_LISTING_SECONDS = 5.0  # short, because there is a cached copy to fall back on


def is_in_cache(name: str, cache_dir: str | None) -> bool:
    """Whether the cache has the config.json of a repository with this name."""
    from huggingface_hub import errors, try_to_load_from_cache

    folder = Path(cache_dir).expanduser() if cache_dir else None
    with contextlib.suppress(errors.HFValidationError):
        return isinstance(try_to_load_from_cache(name, "config.json", folder), str)
    return False


class _Download(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._chunk = io.BytesIO()
        self._position = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        if not (count := self._chunk.readinto(buffer)):
            self._chunk = io.BytesIO(next(self._chunks, b""))
            count = self._chunk.readinto(buffer)
        self._position += count
        return count


class HubRepository:
    """One commit of a model. The cached commit is preferred, so a model never updates by itself.

    Other programs share the cache, and may have left only some of a model's files in it. A file
    that is neither cached nor recorded as absent from the commit is *unknown*. Only unknown files
    make Camshaft use the network.
    """

    def __init__(
        self, name: str, revision: str | None, cache_dir: str | None, token: str | bool | None
    ) -> None:
        self._name = name
        self._revision = revision
        self._cache_dir = Path(cache_dir).expanduser() if cache_dir else None
        self._token = token
        self.is_reachable = True  # until a listing fails
        self.sizes: dict[str, int] = {}  # bytes by file name, once the files have been listed
        with self._explaining_errors():
            self.folder = self._find_snapshot()  # None until a file has been downloaded
            if not self.folder:
                self._list(_FIRST_LISTING_SECONDS)

    def list_files(self) -> list[str] | None:
        """Returns the names of all the commit's files, or None if the hub can't be reached."""
        try:
            if not self.sizes:
                self._list(_LISTING_SECONDS)
        except Exception:  # the HTTP library's own errors come through too
            self.is_reachable = False
            return None
        return list(self.sizes)

    def fetch(self, files: Sequence[str]) -> None:
        """Downloads the files that exist and aren't cached.

        It goes one by one, because `snapshot_download` needs a tree listing that some mirrors lack.
        """
        from huggingface_hub import errors, hf_hub_download

        for file in files:
            if self.folder and (self.folder / file).is_file():
                continue
            with self._explaining_errors(), contextlib.suppress(errors.RemoteEntryNotFoundError):
                hf_hub_download(
                    self._name,
                    file,
                    revision=self._pinned_revision,
                    cache_dir=self._cache_dir,
                    token=self._token,
                )
                self.folder = self.folder or self._find_snapshot()

    @contextlib.contextmanager
    def stream(self, file: Path) -> Iterator[tuple[BinaryIO, int]]:
        """Opens a file on the hub, and gives its size. Only what is read is downloaded."""
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        url = hf_hub_url(self._name, str(file), revision=self._pinned_revision)
        headers = build_hf_headers(token=self._token)

        def chunks() -> Generator[bytes, None, None]:
            with (
                self._explaining_errors(),
                get_session().stream(
                    "GET",
                    url,
                    headers=headers,
                    follow_redirects=True,
                    timeout=_FIRST_LISTING_SECONDS,
                ) as response,
            ):
                hf_raise_for_status(response)
                yield from response.iter_bytes()

        with contextlib.closing(chunks()) as stream:
            yield io.BufferedReader(_Download(stream)), self.sizes[str(file)]

    def fetch_optional(self, files: Sequence[str]) -> None:
        """Fetches each unknown file or records its absence. Without the hub, they stay unknown."""
        if not (unknown := self.unknown_among(files)) or (listed := self.list_files()) is None:
            return
        self.fetch([file for file in unknown if file in listed])
        for file in unknown:
            if file not in listed:
                self._record_absence(file)

    def unknown_among(self, files: Sequence[str]) -> list[str]:
        return [file for file in files if not self._is_known(file)]

    @property
    def _pinned_revision(self) -> str | None:
        """The cached commit, if there is one. A snapshot's folder is named after its commit."""
        return self.folder.name if self.folder else self._revision

    def _find_snapshot(self) -> Path | None:
        from huggingface_hub import errors, snapshot_download

        try:
            folder = snapshot_download(
                self._name,
                revision=self._revision,
                cache_dir=self._cache_dir,
                allow_patterns=[],
                local_files_only=True,
            )
        except errors.EntryNotFoundError:
            return None
        return Path(folder)

    def _list(self, seconds: float) -> None:
        from huggingface_hub import HfApi

        revision = self._pinned_revision or "main"
        info = HfApi(token=self._token).model_info(
            self._name, revision=revision, timeout=seconds, files_metadata=True
        )
        self.sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}

    def _is_known(self, file: str) -> bool:
        from huggingface_hub import try_to_load_from_cache

        if not self.folder:
            return False
        # This gives a path if the file is cached, and a sentinel if it is recorded as absent.
        found = try_to_load_from_cache(self._name, file, self._cache_dir, self.folder.name)
        return found is not None or self._absence_marker(self.folder.name, file).is_file()

    def _record_absence(self, file: str) -> None:
        """Asks for the file, so that huggingface_hub caches the hub's 404.

        Some mirrors give an error that it doesn't cache. Camshaft then keeps a marker of its own.
        """
        if not self.folder or not os.access(self.folder, os.W_OK):
            return
        with contextlib.suppress(ModelError):
            self.fetch([file])
        if not self._is_known(file):
            marker = self._absence_marker(self.folder.name, file)
            with contextlib.suppress(OSError):
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()

    def _absence_marker(self, commit: str, file: str) -> Path:
        """A path in the assets folder, which huggingface_hub sets aside for other libraries."""
        from huggingface_hub.constants import HF_ASSETS_CACHE

        assets = self._cache_dir / "assets" if self._cache_dir else Path(HF_ASSETS_CACHE)
        return assets / "camshaft" / "absent" / commit / file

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
