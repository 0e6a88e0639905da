"""Predict a scene window by window, into GeoTIFF files."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from ddb.core.console import track_progress
from ddb.inference.prediction import ScenePreview, quantize_confidence
from ddb.inference.predictor import Predictor
from ddb.inference.scene_reader import SceneReader, is_scene_file
from ddb.inference.streamed_input import StreamedInput
from ddb.ingestion import provenance

MAX_OVERLAY_PIXELS = 4096**2


class SceneInput(StreamedInput):
    def get_suffixes(self, overlays: bool, confidence: bool) -> dict[str, str]:
        suffixes = {
            "masks": ".tif",
            "overlays": ".jpg" * overlays,
            "confidence": ".tif" * confidence,
        }
        return {kind: suffix for kind, suffix in suffixes.items() if suffix}

    def write_results(self, predictor: Predictor, paths: Mapping[str, Path]) -> Sequence[str]:
        from ddb.inference.geotiff_writer import stream_geotiff
        from ddb.ingestion.scenes.georeference import read_georeference

        scene = SceneReader.from_file(self.path, predictor.preprocessor)
        georeference, classes = read_georeference(self.path), predictor.metadata.classes
        preview = ScenePreview(scene.size, MAX_OVERLAY_PIXELS) if "overlays" in paths else None
        with ExitStack() as stack:
            writers = {
                kind: stack.enter_context(
                    stream_geotiff(paths[kind], scene.size, georeference, table)
                )
                for kind, table in (("masks", classes), ("confidence", None))
                if kind in paths
            }
            parts = predictor.segment_scene(scene, confidence="confidence" in paths)
            for region, part in track_progress(parts, self.path.name, len(scene.tiles)):
                writers["masks"](region, part.mask)
                if part.confidence is not None:
                    writers["confidence"](region, quantize_confidence(part.confidence))
                if preview:
                    preview.add_region(region, part.overlay())
        if preview:
            source = provenance.identify_source(self.path)
            paths["overlays"].write_bytes(provenance.encode_output(preview.image, ".jpg", source))
        return scene.notes


def find_scene_inputs(paths: Iterable[Path]) -> list[SceneInput]:
    return [SceneInput(path) for path in paths if is_scene_file(path)]
