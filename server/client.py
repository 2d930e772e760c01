"""The only code that opens a connection. It talks to one server, follows no redirect, and bounds every reply."""

import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError
from yarl import URL

from ..catalog.errors import InputError
from ..catalog.files import MIB

KEY_VARIABLE = "ROOFCAST_API_KEY"

CONNECT_SECONDS, READ_SECONDS = 5.0, 20.0
MOST_BYTES = 16 * MIB
_LONGEST_QUOTE = 200  # characters of a server's own words
_ENDPOINT = re.compile(r"(/v1(/(models|completions|chat/completions))?|/metrics|/health)?/*$")


class ServerError(InputError):
    """The server cannot be reached, or does not answer as an engine would."""


def base_url(text: str) -> URL:
    """The server's address, from any URL by which people usually name it, such as `localhost:8000/v1`."""
    try:
        url = URL(text.strip() if "://" in text else f"http://{text.strip()}")
    except ValueError:
        url = URL()
    if url.user or url.password or url.query_string:
        raise InputError(f"The URL must hold no credentials and no query. Put a key in {KEY_VARIABLE}.")
    if url.scheme not in ("http", "https") or not url.host:
        raise InputError("That is not the URL of a server. Write it as http://HOST:PORT.")
    return url.with_path(_ENDPOINT.sub("", url.path))


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: URL, key: str) -> None:
        self._session, self._key = session, key
        self.url = str(url).rstrip("/")

    async def text(self, path: str) -> str | None:
        """The body at `path`, or None if the server has no such page."""
        with self._explained(path):
            async with self._session.get(self.url + path, allow_redirects=False) as response:
                self._check_access(response, path)
                return await self._body(response, path) if response.ok else None

    async def json(self, path: str) -> Any:
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(await self.text(path) or "null")
        return None

    async def events(self, path: str, body: bytes, most_bytes: int) -> AsyncGenerator[bytes, None]:
        """The data of each server-sent event in the answer to a POST. The caller bounds the time."""
        headers, patient = {"Content-Type": "application/json"}, aiohttp.ClientTimeout(sock_connect=READ_SECONDS)
        with self._explained(path):
            async with self._session.post(
                self.url + path, data=body, headers=headers, allow_redirects=False, timeout=patient
            ) as response:
                self._check_access(response, path)
                if not response.ok:
                    said = self.quote(await self._body(response, path))
                    raise ServerError(f"The server refused a request with HTTP {response.status}: {said}")
                async for line in response.content:
                    if (most_bytes := most_bytes - len(line)) < 0:
                        raise ServerError("The server streamed far more than was asked for, so the reply was dropped.")
                    if line.startswith(b"data:"):
                        yield line[len(b"data:") :].strip()

    def quote(self, words: object) -> str:
        """A server's words on one short line. Some servers repeat the key in their errors."""
        text = str(words).replace(self._key, "[key]") if self._key else str(words)
        return " ".join(text.split())[:_LONGEST_QUOTE]

    async def _body(self, response: aiohttp.ClientResponse, path: str) -> str:
        body = bytearray()
        async for piece in response.content.iter_any():
            body += piece
            if len(body) > MOST_BYTES:
                raise ServerError(
                    f"{self.url}{path} is over {MOST_BYTES // MIB} MiB. Check that this is an LLM server."
                )
        return body.decode(errors="replace")

    def _check_access(self, response: aiohttp.ClientResponse, path: str) -> None:
        if response.status in (401, 403):
            cure = f"Check the key in {KEY_VARIABLE}." if self._key else f"Put its key in {KEY_VARIABLE}."
            raise ServerError(f"{self.url}{path} answered HTTP {response.status}. {cure}")
        if 300 <= response.status < 400:
            raise ServerError(f"{self.url}{path} redirects, which roofcast does not follow. Give the server's own URL.")

    @contextmanager
    def _explained(self, path: str) -> Iterator[None]:
        try:
            yield
        except aiohttp.ClientConnectorError as error:
            cause = self.quote(error.os_error.strerror or error.os_error)
            raise ServerError(f"Cannot connect to {self.url}: {cause}. Check the URL, and that it is up.") from None
        except TimeoutError:
            raise ServerError(f"{self.url}{path} did not answer in time. Check that the server has started.") from None
        except (aiohttp.ClientError, HttpProcessingError, ValueError) as error:
            raise ServerError(f"{self.url}{path} gave no proper HTTP answer: {self.quote(error)}.") from None


@asynccontextmanager
async def connect(url: URL, key: str = "") -> AsyncIterator[Client]:
    """A client with no proxy and no cookies. Each request has a connection of its own, so none finds a stale one."""
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{KEY_VARIABLE} holds a character that no key has. Set it again.")
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=READ_SECONDS, sock_connect=CONNECT_SECONDS),
        headers={"Accept-Encoding": "identity", **({"Authorization": f"Bearer {key}"} if key else {})},
        auto_decompress=False,
        cookie_jar=aiohttp.DummyCookieJar(),
    ) as session:
        yield Client(session, url, key)
