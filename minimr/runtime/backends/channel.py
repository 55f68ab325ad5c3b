"""The master's end of a worker's connection, which never waits.

A master that blocked in a long send or on half a message could deadlock with the worker, and could time out
nothing meanwhile. The framing is that of `multiprocessing.connection`, which the worker's end uses.
"""

import os
import struct
from collections import deque

_SHORT, _LONG = struct.Struct("!i"), struct.Struct("!iQ")
_READ_SIZE = 1 << 18


class Channel:
    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor = descriptor
        self.unsent: deque[memoryview] = deque()
        # False if an interruption came in the middle of a call, so that bytes may be lost or doubled.
        self.in_step = True
        self._received = bytearray()

    def send(self, data: bytes) -> None:
        self.in_step = False
        header = _SHORT.pack(len(data)) if len(data) < 1 << 31 else _LONG.pack(-1, len(data))
        self.unsent += map(memoryview, (header + data,) if len(data) < _READ_SIZE else (header, data))
        self.flush()

    def flush(self) -> None:
        """Writes as much as fits."""
        self.in_step = False
        try:
            while self.unsent:
                self.unsent[0] = self.unsent[0][os.write(self.descriptor, self.unsent[0]) :]
                if not self.unsent[0]:
                    self.unsent.popleft()
        except BlockingIOError:
            pass
        except OSError:
            self.unsent.clear()  # The worker's death shows when the connection is next read.
        self.in_step = True

    def receive(self) -> list[bytes] | None:
        """The messages that are now whole, or None if the worker has closed its end."""
        self.in_step = False
        messages = self._read()
        self.in_step = True
        return messages

    def _read(self) -> list[bytes] | None:
        try:
            data = os.read(self.descriptor, _READ_SIZE)
        except BlockingIOError:
            return []
        except OSError:
            return None
        if not data:
            return None
        self._received += data
        messages = []
        while span := self._first_message():
            messages.append(bytes(memoryview(self._received)[span]))
            del self._received[: span.stop]
        return messages

    def _first_message(self) -> slice | None:
        header = _LONG if self._received.startswith(_SHORT.pack(-1)) else _SHORT
        if len(self._received) < header.size:
            return None
        end = header.size + header.unpack_from(self._received)[-1]
        return slice(header.size, end) if end <= len(self._received) else None
