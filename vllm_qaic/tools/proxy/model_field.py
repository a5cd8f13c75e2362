"""Find the model that a request is for."""

import asyncio
import math

import msgspec
from aiohttp import web
from python_multipart import create_form_parser
from python_multipart.multipart import Field


class _Named(msgspec.Struct):
    """The one field of a JSON body that the proxy reads."""

    model: str | None = None


_JSON = msgspec.json.Decoder(_Named)


async def model_named_in(request: web.Request, body: bytes) -> str | None:
    """The `model` of its query, or else of its JSON or its form."""
    if (name := request.query.get("model")) or not body:
        return name
    try:
        if request.content_type.startswith("multipart/"):
            return await asyncio.to_thread(_in_form, request.headers["Content-Type"], body)
        return _JSON.decode(body.removeprefix(b"\xef\xbb\xbf")).model
    except (ValueError, RecursionError):
        # The default model's server has the right words for a bad body.
        return None


def _in_form(content_type: str, body: bytes) -> str | None:
    fields: list[Field] = []
    headers = {"Content-Type": content_type.encode(errors="replace")}
    parser = create_form_parser(headers, fields.append, None, {"MAX_MEMORY_FILE_SIZE": math.inf})
    parser.write(body)
    parser.finalize()
    # As in the server, the last one counts.
    return ({field.field_name: field.value for field in fields}.get(b"model") or b"").decode()
