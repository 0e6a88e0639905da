"""An input of `ddb predict` whose results are written to files piece by piece."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ddb.inference.predictor import Predictor


@dataclass(frozen=True)
class StreamedInput(ABC):
    """A scene, a volume or a video. `PredictionWriter` stamps and renames the files it writes."""

    path: Path  # of a series of files, the first; it identifies the input in provenance records

    def list_files(self) -> Sequence[Path]:
        """The files that the input consists of, which are not predicted as images."""
        return [self.path]

    def get_output_stem(self, relative_path: Path) -> Path:
        """The results' relative path without a suffix, from that of `path`."""
        return relative_path.with_suffix("")

    @abstractmethod
    def get_suffixes(self, overlays: bool, confidence: bool) -> dict[str, str]:
        """The suffix, out of RESULT_SUFFIXES, of each result to write, by its directory.

        The suffix "" stands for a directory of files from `provenance.encode_output`.
        """

    @abstractmethod
    def write_results(self, predictor: Predictor, paths: Mapping[str, Path]) -> Sequence[str]:
        """Write a file to each of `paths`, keyed as by `get_suffixes`. Returns notes for the user.

        Raises UserError if the input is invalid, and OSError if a file cannot be written.
        """
