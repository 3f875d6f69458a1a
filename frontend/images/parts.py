"""Recognizes images among the parts of a message, in the spelling of any API."""

from collections.abc import Iterator, Mapping
from typing import Any

from camshaft.errors import InvalidRequestError
from camshaft.frontend.requests import checks
from camshaft.frontend.requests.prompts import ChatPrompt, Prompt, TextPrompt

# The types of content parts that aren't text, and their kinds of media
MEDIA = {
    **dict.fromkeys(("image", "image_url", "image_pil", "input_image"), "image"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("video", "video_url", "input_video"), "video"),
    **dict.fromkeys(("document", "file", "input_file"), "file"),
}

ImagePart = Mapping[str, Any]


def is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and MEDIA.get(str(part.get("type"))) == "image"


def inline_image(base64: Any) -> dict[str, Any]:
    return {"type": "image", "source": {"type": "base64", "data": base64}}


def find_images(prompt: Prompt) -> Iterator[ImagePart]:
    """Yield a prompt's images in order. It passes over what is malformed, for others to refuse."""
    if isinstance(prompt, TextPrompt):
        yield from ({"type": "image", "image": each} for each in prompt.images)
    elif isinstance(prompt, ChatPrompt) and isinstance(prompt.messages, list | tuple):
        for message in prompt.messages:
            if isinstance(message, Mapping) and isinstance(message.get("content"), list):
                yield from filter(is_image, message["content"])


def source_of(part: ImagePart) -> Any:
    """Return an image's URL, or in Python its file's bytes or a Pillow image."""
    match part:
        case {"source": {"type": "base64", "data": data}}:
            return "data:;base64," + checks.text("data", data)
        case {"source": {"type": "url", "url": url}} | {"image_url": {"url": url}}:
            return checks.text("url", url)
    for name in ("image_url", "image_pil", "image", "url"):
        if part.get(name) is not None:
            return part[name]
    raise InvalidRequestError(
        "It has neither data nor a URL. Files' ids aren't supported, so send it inline.", "messages"
    )


def wants_low_detail(part: ImagePart) -> bool:
    holder = part["image_url"] if isinstance(part.get("image_url"), Mapping) else part
    detail = holder.get("detail") or "auto"
    return checks.one_of("detail", detail, ("auto", "low", "high", "original")) == "low"
