"""minimr without the profiler and without counting each step's records, to measure what those cost."""

import json
import sys

from everyday.unwatched import main_with

PATCH = (
    "from minimr.task.stream import CountedStream; "
    "CountedStream.segments = lambda self, *each: self._stream.segments(*each); "
)

if __name__ == "__main__":
    sys.argv[4] = json.dumps(json.loads(sys.argv[4]) | {"profile": False})
    main_with(PATCH)
