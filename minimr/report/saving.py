"""The files that tell of a run."""

import json

from minimr.errors import JobFailed
from minimr.job.resolved import ResolvedJob
from minimr.record import RECORD_NAME, RunRecord


def documents(record: RunRecord) -> dict[str, str]:
    return {RECORD_NAME: json.dumps(record)}


def save_failure(error: JobFailed, record: RunRecord, resolved: ResolvedJob) -> None:
    record["error"] = str(error)
