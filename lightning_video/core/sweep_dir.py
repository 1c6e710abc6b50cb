"""A sweep's directory: a run directory for each job, and a record of how each job ended."""

import json
from pathlib import Path
from typing import Literal, NamedTuple

from lightning_video.core.errors import UserError
from lightning_video.core.files import write_json

JOB_FORMAT = 1


class Job(NamedTuple):
    number: int
    overrides: list[str]
    run: str  # its run directory, relative to the sweep's if it is inside
    status: Literal["unfinished", "done", "failed"] = "unfinished"
    error: str | None = None
    objective: str | None = None


class SweepDir:
    """A sweep's job records. Each job has its own file, since jobs may run on different machines."""

    def __init__(self, path: Path) -> None:
        self.path, self._records = path, path / "jobs"

    def record(self, job: Job) -> None:
        write_json(self._records / f"{job.number}.json", {"format": JOB_FORMAT, **job._asdict()})

    def job(self, number: int) -> Job:
        values = json.loads((file := self._records / f"{number}.json").read_bytes())
        if values.pop("format", None) != JOB_FORMAT:
            raise UserError(f"{file} is not of format {JOB_FORMAT}; upgrade lightning_video")
        return Job(**values)

    def jobs(self) -> list[Job]:
        numbers = sorted(int(file.stem) for file in self._records.glob("*.json") if file.stem.isdigit())
        return [self.job(number) for number in numbers]
