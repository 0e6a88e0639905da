"""The output directory of `ddb predict`.

A file is replaced only if it is an unmodified result for the same image, or has the new pixels.
"""

import os
import shutil
import threading
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from ddb.core.errors import UserError, format_truncated_list
from ddb.core.filesystem import fsync_path, get_temporary_path, write_atomically
from ddb.inference.prediction import Prediction, quantize_confidence
from ddb.inference.prediction_gitignore import write_gitignore_files
from ddb.inference.prediction_legend import encode_legend, has_legend_header, validate_legend
from ddb.inference.predictor import Predictor
from ddb.inference.scene_input import find_scene_inputs
from ddb.inference.sequence_inputs import find_sequence_inputs
from ddb.inference.streamed_input import StreamedInput
from ddb.ingestion import provenance
from ddb.ingestion.generated_files import LEGEND_NAME, RESULT_SUFFIXES, STREAMED_SUFFIXES, has_stamp
from ddb.ingestion.layouts.file_discovery import (
    UNSUPPORTED_EXTENSIONS,
    list_children,
    list_image_files,
    normalize_name,
    walk_files,
)
from ddb.ingestion.scenes.scene_header import read_scene_page

SUFFIXES = {"masks": ".png", "overlays": ".jpg", "confidence": ".png"}  # of an image's results
# Each returns the streamed inputs among the files that those before it have left.
STREAMED_INPUT_FINDERS = (find_sequence_inputs, find_scene_inputs)

ResultFiles = Mapping[Path, Sequence[Path]]  # by result, which is a file or a directory of frames


class PredictionWriter:
    def __init__(
        self,
        input_path: Path,
        output_directory: Path,
        write_overlays: bool,
        class_names: Sequence[str],
    ) -> None:
        """Validate `output_directory` without writing to it."""
        self.output_directory, self.write_overlays = output_directory, write_overlays
        self.legend = encode_legend(class_names)
        self.relative_paths = self._list_inputs(input_path)  # by input path
        self.image_paths = list(self.relative_paths)  # the inputs of `write_prediction`
        self.streamed_inputs: list[StreamedInput] = []
        for find_inputs in STREAMED_INPUT_FINDERS:
            found = find_inputs({path: self.relative_paths[path] for path in self.image_paths})
            self.streamed_inputs += found
            files = {path for streamed_input in found for path in streamed_input.list_files()}
            self.image_paths = [path for path in self.image_paths if path not in files]
        self._stems = {path: self.relative_paths[path].with_suffix("") for path in self.image_paths}
        for item in self.streamed_inputs:
            self._stems[item.path] = item.get_output_stem(self.relative_paths[item.path])
        self._directory_stems = {
            self._stems[item.path]
            for item in self.streamed_inputs
            if "" in item.get_suffixes(overlays=True, confidence=True).values()
        }
        self.modified_paths: list[Path] = []  # edited by the user, and so not overwritten
        self._lock, self._is_initialized = threading.Lock(), False
        images_by_mask = defaultdict(list)
        for path, stem in self._stems.items():
            if path.suffix.lower() not in UNSUPPORTED_EXTENSIONS:  # such as the RAW beside a JPEG
                images_by_mask[normalize_name(str(stem))].append(path)
        if collision := next((paths for paths in images_by_mask.values() if len(paths) > 1), None):
            raise UserError(
                f"{format_truncated_list(collision)} would get the same mask file; rename one"
            )
        self._validate_result_directories()
        self._validate_existing_files()
        validate_legend(output_directory, self.legend)
        for (image_path,) in images_by_mask.values():
            if image_path.is_file():  # a broken link is reported when it is read
                _validate_source(image_path, self._list_existing_results(self._stems[image_path]))

    def _list_inputs(self, input_path: Path) -> dict[Path, Path]:
        if input_path.is_file():
            return {input_path: Path(input_path.name)}
        return {path: path.relative_to(input_path) for path in list_image_files(input_path)}

    def _get_output_path(self, kind: str, stem: Path, suffix: str) -> Path:
        return self.output_directory / kind / f"{stem}{suffix}"

    def _list_existing_results(self, stem: Path) -> ResultFiles:
        suffixes = [*RESULT_SUFFIXES, *[""] * (stem in self._directory_stems)]
        paths = ((self._get_output_path(kind, stem, s), s) for kind in SUFFIXES for s in suffixes)
        return {
            path: _list_files(path)
            for path, suffix in paths
            if (os.path.isfile if suffix else os.path.isdir)(path)
        }

    def _has_recorded_source(self, result: Path, directory: Path) -> bool:
        return bool(_read_sources(self._list_existing_results(self._get_stem(result, directory))))

    def _validate_result_directories(self) -> None:
        directories = {normalize_name(str(stem)): stem for stem in self._directory_stems}
        for path, stem in self._stems.items():
            for parent in stem.parents if directories else ():
                if directory := directories.get(normalize_name(str(parent))):
                    raise UserError(
                        f"the mask of {path} would be among those of the frames of {directory}; "
                        "rename one, or predict them separately"
                    )

    def _get_stem(self, result: Path, directory: Path) -> Path:
        path = result.relative_to(directory)
        if path.parent in self._directory_stems:
            return path.parent
        suffix = next((s for s in RESULT_SUFFIXES if path.name.endswith(s)), path.suffix)
        return path.with_name(path.name.removesuffix(suffix))

    def _validate_existing_files(self) -> None:
        """Reject other files: beside real masks, predictions could be mistaken for ground truth."""
        inputs = {path.resolve() for path in self.relative_paths}
        foreign = [
            path
            for directory in (self.output_directory / kind for kind in SUFFIXES)
            if directory.is_dir()
            for _, path in walk_files(directory)
            if path.resolve() in inputs
            # An editor may drop the stamp. The image's other results then identify the file.
            or not (has_stamp(path) or self._has_recorded_source(path, directory))
        ]
        legend = self.output_directory / LEGEND_NAME
        if legend.exists() and not has_legend_header(legend):
            foreign.append(legend)
        if foreign:
            raise UserError(
                f"{foreign[0]} is not an earlier prediction, or was edited since; "
                "move it, or choose another --out"
            )

    def write_prediction(self, image_path: Path, prediction: Prediction) -> bool:
        """Thread-safe. Returns False, and writes nothing, if the user has edited the mask."""
        contents = self._encode_results(image_path, prediction)
        writable = self._select_writable(image_path, contents)
        if writable is None:
            return False
        for path in writable:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, contents[path])
        return True

    def write_streamed(
        self, streamed_input: StreamedInput, predictor: Predictor, confidence: bool
    ) -> Sequence[str] | None:
        """Predict, and return the notes. None, with nothing written, if the mask was edited."""
        input_path = streamed_input.path
        suffixes = streamed_input.get_suffixes(self.write_overlays, confidence)
        if not suffixes:  # it only has a note or an error
            return streamed_input.write_results(predictor, {})
        paths = {
            kind: self._get_output_path(kind, self._stems[input_path], suffix)
            for kind, suffix in suffixes.items()
        }
        existing = self._list_existing_results(self._stems[input_path])
        if self._find_protected(input_path, existing, dict.fromkeys(paths.values())) is None:
            return None
        self._initialize_directory()
        # Libraries infer the format from the suffix.
        drafts = {
            kind: Path(f"{get_temporary_path(paths[kind])}{suffixes[kind]}") for kind in paths
        }
        try:
            for draft in drafts.values():
                draft.parent.mkdir(parents=True, exist_ok=True)
                _remove_result(draft)
            notes = streamed_input.write_results(predictor, drafts)
            source = provenance.identify_source(input_path)
            for draft in drafts.values():
                if draft.name.endswith(STREAMED_SUFFIXES):
                    provenance.append_trailer(draft, source)
                for file in _list_files(draft):
                    fsync_path(file)
            writable = self._select_writable(input_path, dict.fromkeys(paths.values()))
            for kind, path in paths.items():
                if path in (writable or ()):
                    if drafts[kind].is_dir():  # a rename replaces no directory that has files
                        _remove_result(path)
                    drafts[kind].replace(path)
                    fsync_path(path.parent)
            return None if writable is None else notes
        finally:
            for draft in drafts.values():
                _remove_result(draft)

    def _find_protected(
        self, input_path: Path, existing: ResultFiles, contents: Mapping[Path, bytes | None]
    ) -> list[Path] | None:
        """The `existing` results that the user has edited. None if the mask is one of them.

        `contents` has each new result, which is None if it is streamed.
        """
        has_known_source = _validate_source(input_path, existing)
        protected = [
            path
            for path, files in existing.items()
            if _is_protected(path, files, contents.get(path))
        ]
        masks = [path for path in protected if path.is_relative_to(self.output_directory / "masks")]
        conflicts = [path for path in protected if path in contents or path in masks]
        if conflicts and not has_known_source:
            raise UserError(
                f"{conflicts[0]} differs from the new result for {input_path}, and has no "
                "checksum to show that it is unedited; it was kept, so delete it or choose another "
                "--out"
            )
        self.modified_paths += [path for path in conflicts if path not in self.modified_paths]
        return None if masks else protected

    def _select_writable(
        self, input_path: Path, contents: Mapping[Path, bytes | None]
    ) -> Collection[Path] | None:
        """The paths of `contents` that may be replaced. Deletes the results that become stale.

        Called just before writing, since the user may edit a file during a long run.
        """
        existing = self._list_existing_results(self._stems[input_path])
        protected = self._find_protected(input_path, existing, contents)
        self._initialize_directory()
        if protected is None:
            return None
        for path in existing:
            if path not in contents and path not in protected:
                _remove_result(path)
        return [path for path in contents if path not in protected]

    def _encode_results(self, image_path: Path, prediction: Prediction) -> dict[Path, bytes]:
        source, confidence = provenance.identify_source(image_path), prediction.confidence
        results = {
            "masks": prediction.mask,
            "overlays": prediction.overlay() if self.write_overlays else None,
            "confidence": None if confidence is None else quantize_confidence(confidence),
        }
        georeference = None
        if read_scene_page(image_path):
            from ddb.inference.geotiff_writer import encode_geotiff
            from ddb.ingestion.scenes.georeference import read_georeference

            georeference = read_georeference(image_path)
        contents = {}
        for kind, values in results.items():
            if values is None:
                continue
            if georeference and kind != "overlays":
                classes = prediction.classes if kind == "masks" else None
                suffix, content = ".tif", encode_geotiff(values, georeference, classes)
                content = provenance.add_trailer(content, suffix, source)
            else:
                suffix = SUFFIXES[kind]
                content = provenance.encode_output(values, suffix, source)
            contents[self._get_output_path(kind, self._stems[image_path], suffix)] = content
        return contents

    def _initialize_directory(self) -> None:
        """Write the legend and .gitignore first, so a killed run leaves no mask without them."""
        with self._lock:
            if not self._is_initialized:
                self.output_directory.mkdir(parents=True, exist_ok=True)
                write_gitignore_files(self.output_directory, SUFFIXES)
                write_atomically(self.output_directory / LEGEND_NAME, self.legend, concurrent=True)
                self._is_initialized = True


def _list_files(result: Path) -> list[Path]:
    return list_children(result) if result.is_dir() else [result]


def _read_sources(results: ResultFiles) -> dict[Path, provenance.SourceIdentity]:
    """The recorded source of each of `results` that has one."""
    return {
        path: source
        for path, files in results.items()
        if (source := next(filter(None, map(provenance.read_source, files)), None))
    }


def _validate_source(image_path: Path, results: ResultFiles) -> bool:
    """Whether one of `results` has `image_path` as its source. Raises if one has another."""
    sources = _read_sources(results)
    for path, source in sources.items():
        if not provenance.matches_source(source, image_path):
            raise UserError(
                f"{path} is the result for another image than {image_path}, of the same name; "
                "choose another --out"
            )
    return bool(sources)


def _remove_result(result: Path) -> None:
    if result.is_dir():
        shutil.rmtree(result)
    else:
        result.unlink(missing_ok=True)


def _is_protected(path: Path, files: Sequence[Path], content: bytes | None) -> bool:
    """Whether replacing `path` with `content`, or with anything for None, could lose an edit."""
    if all(map(provenance.is_unmodified, files)):
        return False
    # An edit of a GeoTIFF may be to its georeferencing alone.
    return (
        content is None or path.suffix == ".tif" or not provenance.has_equal_pixels(path, content)
    )
