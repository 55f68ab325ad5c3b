"""Estimating how long an attempt still needs, from its recent speed."""

from minimr.tasks.lease import Lease


class Pace:
    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._moved_at = 0.0
        self._begun = 0.0
        self._speed = 0.0

    def estimate(self, now: float) -> tuple[float, float]:
        """The fraction done and the seconds left, `now` seconds into the attempt."""
        begun, left, unit = self._lease.progress()
        if not begun:
            # Time spent getting ready says nothing about the records.
            self._moved_at = now
            return 0, 0
        waited = max(now - self._moved_at, 1e-6)
        if begun > self._begun:
            self._speed = (begun - self._begun) / waited
            self._begun, self._moved_at = begun, now
        else:
            self._speed = min(self._speed, unit / waited)
        return begun / (begun + left), left / self._speed
