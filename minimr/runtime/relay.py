"""Handing what users' functions print in a worker to the master."""

import codecs
import io
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from minimr.runtime.messages import Printed

_STANDARD_ERROR = 2


class Relay:
    """Becomes this process's `sys.stdout` and `sys.stderr`, and sends whole lines."""

    def __init__(self, send: Callable[[Printed], None]) -> None:
        self._send = send
        self._streams: dict[str, io.TextIOWrapper] = {}

    def install(self) -> None:
        """Also undoes it if an earlier job has closed or replaced the streams."""
        for name in ("stdout", "stderr"):
            if name not in self._streams or self._streams[name].closed:
                relayed = _RelayedBytes(self._send, name)
                self._streams[name] = io.TextIOWrapper(
                    relayed, "utf-8", "backslashreplace", line_buffering=True
                )
            setattr(sys, name, self._streams[name])

    def flush(self) -> None:
        for stream in self._streams.values():
            with suppress(ValueError):  # Closed by a user's function.
                stream.flush()


class _RelayedBytes(io.BytesIO):
    def __init__(self, send: Callable[[Printed], None], stream: str) -> None:
        super().__init__()
        self._send = send
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._process = os.getpid()

    def write(self, data: Any) -> int:
        data = bytes(data)
        if os.getpid() != self._process:
            # A fork would garble the worker's messages, or wait for a lock that another thread held.
            with open(_STANDARD_ERROR, "wb", closefd=False) as file:
                return file.write(data)
        self._send(Printed(self._decoder.decode(data), self._stream))
        return len(data)

    def fileno(self) -> int:
        return _STANDARD_ERROR
