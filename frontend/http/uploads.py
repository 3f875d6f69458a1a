"""Reads an uploaded form as it arrives, so that its file goes straight to its place on the disk."""

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request

from camshaft.errors import InvalidRequestError
from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.storage import Files

_MAX_OTHER_BYTES = 1 << 16  # of all but the file: the parts' headers, and the other fields
_BYTES_IN_WRITE = 1 << 20


async def receive_upload(request: Request, files: Files) -> Json:
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind != b"multipart/form-data" or not options.get(b"boundary"):
        raise InvalidRequestError("Send multipart/form-data, with the fields file and purpose.")
    form, received = _Form(), 0
    least_bytes = int(request.headers.get("content-length", 0)) - _MAX_OTHER_BYTES
    async with files.upload(least_bytes) as upload:
        try:
            parser = form.make_parser(options[b"boundary"])
            async for piece in request.stream():
                parser.write(piece)
                received += len(piece)
                if received - form.file_bytes > _MAX_OTHER_BYTES:
                    raise InvalidRequestError(
                        f"Besides the field named file, a form may have {_MAX_OTHER_BYTES} bytes."
                    )
                if len(form.unwritten) >= _BYTES_IN_WRITE:
                    await upload.write(form.take_unwritten())
        except FormParserError as error:
            raise InvalidRequestError(f"The form is not valid: {error}") from None
        if not form.is_complete:
            raise InvalidRequestError("The form ends before its last boundary.")
        if form.filename is None:
            raise InvalidRequestError("The form has no field named file.", "file")
        await upload.write(form.take_unwritten())
        fields = {name: value.decode(errors="replace") for name, value in form.fields.items()}
        return await upload.keep(request.scope["caller"].allowance.owner, form.filename, fields)


class _Form:
    """What the parser has found so far."""

    def __init__(self) -> None:
        self.fields: dict[str, bytearray] = {}
        self.filename: str | None = None
        self.unwritten, self.file_bytes = bytearray(), 0
        self.is_complete = False
        self._header_name, self._header_value, self._disposition = bytearray(), bytearray(), b""
        self._part = bytearray()  # where the present part's data goes

    def make_parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, a, b: self._header_name.extend(data[a:b]),
                "on_header_value": lambda data, a, b: self._header_value.extend(data[a:b]),
                "on_header_end": self._end_header,
                "on_headers_finished": self._begin_data,
                "on_part_data": self._add_data,
                "on_end": self._end,
            },
        )

    def take_unwritten(self) -> bytes:
        data = bytes(self.unwritten)
        self.unwritten.clear()
        return data

    def _end_header(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = bytes(self._header_value)
        self._header_name.clear()
        self._header_value.clear()

    def _begin_data(self) -> None:
        options, self._disposition = parse_options_header(self._disposition)[1], b""
        if (name := options.get(b"name", b"").decode(errors="replace")) != "file":
            self._part = self.fields[name] = bytearray()
            return
        if self.filename is not None:
            raise InvalidRequestError("The form has two files. Upload one at a time.", "file")
        self.filename = options.get(b"filename", b"upload").decode(errors="replace")
        self._part = self.unwritten

    def _add_data(self, data: bytes, start: int, end: int) -> None:
        self._part += data[start:end]
        if self._part is self.unwritten:
            self.file_bytes += end - start

    def _end(self) -> None:
        self.is_complete = True
