"""Receives a request's body within limits of size and time, and spools a large one to disk."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import IO, NamedTuple

import pydantic
from fastapi import HTTPException, Request
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect
from starlette.types import Message

MAX_UPLOAD_BYTES = 32 * 2**20
MAX_JSON_BYTES = 2**20
IDLE_TIMEOUT_SECONDS = 20
UPLOAD_TIMEOUT_SECONDS = 300
_MAX_IN_MEMORY_BYTES = 2**20


class Upload(NamedTuple):
    """A request's body, or the file of a multipart form together with the form's other values."""

    file: IO[bytes]
    form_values: list[tuple[str, str]]

    def read_bytes(self, size: int = -1) -> bytes:
        self.file.seek(0)
        return self.file.read(size)

    @property
    def is_json(self) -> bool:
        """Clients often omit the content type, and no image format starts with a brace."""
        return self.read_bytes(64).lstrip().startswith(b"{")

    def merge_form_values[T: pydantic.BaseModel](self, parameters: T) -> T:
        """Returns the query `parameters` with the form's values added."""
        values = parameters.model_dump()
        for name, text in self.form_values:
            values[name] = [*values[name], text] if isinstance(values.get(name), list) else text
        return parameters.model_validate(values)

    def parse_json[T: pydantic.BaseModel](self, schema: type[T]) -> T:
        content = self.read_bytes(MAX_JSON_BYTES + 1)
        if len(content) > MAX_JSON_BYTES:
            raise HTTPException(413, f"JSON may be {MAX_JSON_BYTES >> 20} MiB at most.")
        try:
            return schema.model_validate_json(content)
        except pydantic.ValidationError as error:
            raise RequestValidationError(error.errors()) from None


@asynccontextmanager
async def receive_upload(request: Request) -> AsyncIterator[Upload]:
    """Yields the request's upload, whose file is deleted afterwards."""
    limited_request = _limit_request(request)
    content_type = request.headers.get("content-type", "").lower()
    try:
        with tempfile.SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES) as body:
            if content_type.startswith("multipart/form-data"):
                parsed = limited_request.form(max_files=1, max_fields=100, max_part_size=2**16)
                async with parsed as form:
                    entries = form.multi_items()
                    files = (value.file for _, value in entries if isinstance(value, UploadFile))
                    texts = [(name, value) for name, value in entries if isinstance(value, str)]
                    yield Upload(next(files, body), texts)
                return
            async for chunk in limited_request.stream():
                body.write(chunk)
            yield Upload(body, [])
    except ClientDisconnect:
        raise HTTPException(400, "The client disconnected during the upload.") from None


def _limit_request(request: Request) -> Request:
    """Returns `request` with a body that raises HTTPException past the size or the timeouts."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + UPLOAD_TIMEOUT_SECONDS
    received_bytes = 0

    async def receive_message() -> Message:
        nonlocal received_bytes
        try:
            async with asyncio.timeout_at(min(deadline, loop.time() + IDLE_TIMEOUT_SECONDS)):
                message = await request.receive()
        except TimeoutError:
            raise HTTPException(408, "The upload timed out.", {"Connection": "close"}) from None
        received_bytes += len(message.get("body", b""))
        if received_bytes > MAX_UPLOAD_BYTES:
            raise HTTPException(413, f"An upload may be {MAX_UPLOAD_BYTES >> 20} MiB at most.")
        return message

    return Request(request.scope, receive_message)
