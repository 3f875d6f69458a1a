"""Reads a prompt's images into the texts and pictures that stand for them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from hashlib import sha256
from typing import Any, TypeAlias

from camshaft.config import EngineConfig
from camshaft.errors import InvalidRequestError
from camshaft.frontend.images import sources
from camshaft.frontend.images.layouts import Layout
from camshaft.frontend.images.parts import ImagePart, find_images, source_of, wants_low_detail
from camshaft.frontend.requests import checks
from camshaft.frontend.requests.prompts import Prompt
from camshaft.frontend.service.interface import Urgency
from camshaft.frontend.service.slow_work import FairQueue, SlowWork, estimate_cost, give_way
from camshaft.protocol.messages import Picture
from camshaft.system.sized_cache import SizedCache

Expansion: TypeAlias = list[str | Picture]  # of one image. Each picture's `start` is still 0

# A request's images aren't decoded while live requests that are as urgent hold so many pixels.
MAX_LIVE_PIXEL_BYTES = 256 << 20
MAX_FETCHED_BYTES = 64 << 20  # for one request
_FETCHES_AT_ONCE = 16  # of bulk work, and as many of all other work
_RECHECK_SECONDS = 0.05
_LOW_DETAIL_SIDE = 512


class ImageReader:
    """`held_bytes` counts the pixels of live requests that are at least as urgent as a priority."""

    def __init__(
        self,
        config: EngineConfig,
        layout: Layout,
        max_model_len: int,
        slow_work: SlowWork,
        held_bytes: Callable[[int], int],
    ) -> None:
        self._config = config
        self._layout = layout
        self._max_model_len = max_model_len
        self._slow_work = slow_work
        self._held_bytes = held_bytes
        self._cache = SizedCache[bytes, Expansion](config.image_cache_bytes)
        self._queue = FairQueue("requests with images", config)
        self._fetches = [asyncio.Semaphore(_FETCHES_AT_ONCE) for _ in range(2)]

    @contextlib.asynccontextmanager
    async def reading(
        self, prompt: Prompt, salt: bytes, urgency: Urgency
    ) -> AsyncIterator[list[Expansion]]:
        """Fetch and decode all images. Each is slow work of its own, so others get their turns.

        Finish preparing the request inside. Until it starts, nothing else counts its pixels.
        """
        if not (parts := self._find(prompt)):
            yield []
            return
        found = await self._fetch(parts, urgency)
        size = sum(len(each) for each in found if isinstance(each, str | bytes))
        await self._queue.enter(urgency, estimate_cost(json_bytes=size))
        try:
            while self._held_bytes(urgency.priority) > MAX_LIVE_PIXEL_BYTES:  # noqa: ASYNC110
                await asyncio.sleep(_RECHECK_SECONDS)
            expansions: list[Expansion] = []
            tokens = 0
            for index, (part, source) in enumerate(zip(parts, found, strict=True)):
                with _naming(index):
                    cost = estimate_cost(images=1)
                    read = await self._slow_work.run(
                        urgency, cost, self._expand, part, source, salt
                    )
                expansions.append(read)
                tokens += sum(each.end for each in read if isinstance(each, Picture))
                if tokens >= self._max_model_len:  # which bounds the pixels of one request
                    checks.refuse_long_prompt(tokens, self._max_model_len, is_exact=False)
            yield expansions
        finally:
            self._queue.leave(urgency)

    def read_for_counting(self, prompt: Prompt, salt: bytes) -> list[Expansion]:
        """Like `reading`, for a caller that is slow work already. The pictures have no pixels."""
        expansions: list[Expansion] = []
        for index, part in enumerate(self._find(prompt)):
            with _naming(index):
                if sources.is_remote(source := source_of(part)):
                    raise InvalidRequestError("Its tokens can be counted only if it is inline.")
                read = self._expand(part, source, salt)
            expansions.append([p if isinstance(p, str) else p.without_pixels() for p in read])
        return expansions

    def _find(self, prompt: Prompt) -> list[ImagePart]:
        parts = list(find_images(prompt))
        if len(parts) > (limit := self._config.max_images):
            problem = f"The prompt has {len(parts)} images, but limit_mm_per_prompt allows {limit}."
            raise InvalidRequestError(problem, "messages")
        return parts

    async def _fetch(self, parts: list[ImagePart], urgency: Urgency) -> list[Any]:
        """Return each image's source, with the bytes of those that had to be downloaded."""
        found = []
        fetched = 0
        for index, part in enumerate(parts):
            with _naming(index):
                if sources.is_remote(source := source_of(part)):
                    async with self._fetches[urgency.priority >= self._config.bulk_priority]:
                        source = await sources.fetch(
                            source, self._config.allowed_media_domains or ()
                        )
                    if (fetched := fetched + len(source)) > MAX_FETCHED_BYTES:
                        limit = f"the limit of {MAX_FETCHED_BYTES >> 20} MiB"
                        raise InvalidRequestError(f"With it, the downloads are over {limit}.")
            found.append(source)
        return found

    def _expand(self, part: ImagePart, source: Any, salt: bytes) -> Expansion:
        from PIL.Image import Image

        from camshaft.frontend.images.decoding import decode

        is_small = wants_low_detail(part)
        if isinstance(source, str):
            source = sources.read_local(source, self._config.allowed_local_media_path)
        if isinstance(source, Image):
            source = decode(source)
            content = f"{source.size}".encode() + source.tobytes()
        elif isinstance(source, bytes):
            sources.check_size(len(content := source))
        else:
            checks.refuse("image", source, "a URL, a file's bytes or a Pillow image")
        # With the salt, one tenant can't tell from the time whether another has sent an image.
        key = _digest(f"{type(source) is bytes} {is_small} {salt!r}", content)
        if expansion := self._cache.get(key):
            return expansion
        image = decode(source) if isinstance(source, bytes) else source
        if is_small:
            image.thumbnail((_LOW_DETAIL_SIDE, _LOW_DETAIL_SIDE))
        expansion = []
        for piece in self._layout.cut(image):
            if isinstance(piece, str):
                expansion.append(piece)
                continue
            give_way()
            columns, rows = (side // self._layout.token_pixels for side in piece.size)
            digest = _digest(f"{piece.size} {salt!r}", pixels := piece.tobytes())
            expansion.append(Picture(0, rows, columns, digest, pixels, self._layout.is_indivisible))
        size = sum(len(each.pixels) for each in expansion if isinstance(each, Picture))
        self._cache.put(key, expansion, size)
        return expansion


def _digest(facts: str, content: bytes) -> bytes:
    return sha256(facts.encode() + sha256(content).digest()).digest()


@contextlib.contextmanager
def _naming(index: int) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f"Image {index + 1} can't be used. {error}", "messages") from None
