"""Models on the Hugging Face Hub, named as `owner/name`, with any `/subfolder` and `@revision`."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, Self

from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils import disable_progress_bars

from lightning_video.core.errors import UserError

SOURCES = "a run directory, a diffusers folder, a Hub id or starter:<name>"
_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(/(?P<folder>\w[\w.-]*))?(@(?P<revision>[\w./-]+))?")
WEIGHT_FILES = (".safetensors", ".sft", ".pth", ".gguf")  # a mistyped path to one is not looked for on the Hub

_COMMIT = re.compile(r"[0-9a-f]{40}")


class HubError(UserError):
    """The Hub refused a request or lacks the files."""


class UnreachableError(HubError):
    """The Hub did not answer, and the files are not in its local cache."""


class HubId(NamedTuple):
    repository: str
    folder: str | None
    revision: str | None

    @classmethod
    def of(cls, source: str) -> Self:
        found = _ID.fullmatch(source)
        assert found is not None
        return cls(**found.groupdict())

    def __str__(self) -> str:
        return (
            self.repository
            + (f"/{self.folder}" if self.folder else "")
            + (f"@{self.revision}" if self.revision else "")
        )

    @property
    def whole(self) -> "HubId":
        """The id of the whole repository, without the subfolder."""
        return self._replace(folder=None)

    def _patterns(self, files: Sequence[str]) -> list[str]:
        """Glob patterns for `files`. The subfolder matches in any case, as the Hub's repository names do."""
        if self.folder is None:
            return list(files)
        folder = "".join(f"[{letter.lower()}{letter.upper()}]" for letter in self.folder)
        return [f"{folder}/{Path(file).name}" for file in files]

    def _snapshot(self, files: Sequence[str], **settings: Any) -> Any:
        """Download the matching files, with a progress bar only for weights."""
        large = not settings and any(file.endswith((".safetensors", ".bin")) for file in files)
        with self._explained(), nullcontext() if large else disable_progress_bars():
            patterns = self._patterns(files)
            return snapshot_download(self.repository, revision=self.revision, allow_patterns=patterns, **settings)

    def fetch(self, files: Sequence[str]) -> Path:
        """Download the files that match these patterns, and return their local folder."""
        snapshot, folder = Path(self._snapshot(files)), self.folder or ""
        same = (path for path in snapshot.glob("*") if path.name.casefold() == folder.casefold())
        return snapshot / folder if (snapshot / folder).exists() else next(same, snapshot / folder)

    @property
    def is_pinned(self) -> bool:
        return bool(_COMMIT.fullmatch(self.revision or ""))

    def pinned(self) -> "HubId":
        """This id, pinned to the commit that its revision points to now."""
        if self.is_pinned:
            return self
        return self._replace(revision=Path(self._snapshot(["config.json", "model_index.json"])).name)

    def missing(self, files: Sequence[str]) -> dict[str, int]:
        """The size in bytes of each matching file that is not in the local cache yet."""
        found = self._snapshot(files, dry_run=True)
        return {f"{self.repository}/{file.filename}": file.file_size or 0 for file in found if file.will_download}

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError as error:
            fix = "accept its terms on its Hub page, and log in with `hf auth login`"
            raise HubError(f"{self.repository} is gated; {fix}") from error
        except errors.RepositoryNotFoundError as error:
            fix = f"log in with `hf auth login` if it is private, or give {SOURCES}"
            raise HubError(f"'{self}' is no folder here, and the Hub has no model {self.repository}; {fix}") from error
        except errors.RevisionNotFoundError as error:
            fix = "give one of its branches, tags or commits"
            raise HubError(f"{self.repository} has no revision '{self.revision}'; {fix}") from error
        except Exception as error:  # the client's other errors have no common base
            unreached = isinstance(error, errors.LocalEntryNotFoundError | errors.DryRunError)
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise (UnreachableError if unreached else HubError)(
                f"'{self}' is no folder here, and fetching it from the Hub failed: {cause}"
            ) from error


def is_hub_id(source: str) -> bool:
    """Whether `source` has the form `owner/name`, and `owner` is not a local folder."""
    named = _ID.fullmatch(source) and not source.endswith(WEIGHT_FILES)
    return bool(named) and not Path(source.partition("/")[0]).exists()
