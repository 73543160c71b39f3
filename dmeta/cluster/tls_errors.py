"""Keep the failure of one TLS connection from closing the others.

After a write to a closed socket, CPython 3.14 leaves the error in OpenSSL's per-thread queue. Every read
that would block on that thread then raises BrokenPipeError, so one lost worker disconnects them all.
"""

import contextlib
import ssl
from typing import Any

from tornado.iostream import IOStream, SSLIOStream

_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def clear_errors_on_close() -> None:
    """Make tornado, which closes a stream after any error, clear OpenSSL's error queue when it does."""
    SSLIOStream.close = _close_stream  # type: ignore[method-assign,assignment]


def _close_stream(stream: SSLIOStream, exc_info: Any = False) -> None:
    # `ssl` has no function that clears the queue, but a failing `set_ciphers` does so.
    with contextlib.suppress(ssl.SSLError):
        _context.set_ciphers("no-such-cipher")
    IOStream.close(stream, exc_info)
