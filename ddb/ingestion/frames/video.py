"""Read the frames of a video file with PyAV, upright and in presentation order."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ddb.core.errors import UserError
from ddb.core.parallel import get_cpu_count
from ddb.ingestion.decoding.image_decoder import PixelData, translate_errors
from ddb.ingestion.frames.file_types import import_extra
from ddb.ingestion.frames.frame import (
    MAX_FRAME_COUNT,
    MAX_FRAME_PIXELS,
    FrameSequence,
    FrameSource,
    list_frames,
    validate_frame_size,
)
from ddb.ingestion.frames.geometry import PlaneTransform
from ddb.ingestion.frames.reader_cache import cache_reader

# FFmpeg selects a demuxer by content, and those of playlists open other files and URLs.
CONTAINER_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpeg,mpegts,mpegvideo,asf",
    "protocol_whitelist": "none",
}
DECODER_OPTIONS = {"max_pixels": str(MAX_FRAME_PIXELS)}
MAX_RECENT_BYTES = 2**27
DEFAULT_FRAME_RATE = 25
MICROSECONDS = 10**6  # in a second
MIN_DURATION_FRACTION = 0.9  # a muxer may count a last frame that has no duration of its own


class VideoTiming(NamedTuple):
    timestamps: np.ndarray  # (N,) int64, sorted
    keyframes: np.ndarray  # the indices at which decoding can start; none if it cannot seek
    time_base: Fraction  # the seconds in one unit of a timestamp
    last_duration: int
    pixel_aspect_ratio: Fraction  # as stored


@dataclass(frozen=True)
class VideoSource(FrameSource):
    step: int = 1  # of the indices that will be read

    def read_frame(self, index: int, is_mask: bool) -> PixelData:
        with translate_video_errors(self.path):
            frame = _get_decoder(self).decode_frame(index)
            if (frame.height, frame.width) != self.size:
                raise UserError(f"{self.path} changes its frame size; split it at each change")
            # A reformatter is not thread-safe, and another thread may hold the same frame.
            reformatter = import_extra("av", "video").video.reformatter.VideoReformatter()
            pixel_format = "gray16le" if not self.is_8_bit else "rgb24"
            if frame.format.name == "gray":
                pixel_format = "gray"
            values = reformatter.reformat(frame, format=pixel_format).to_ndarray().copy()
        return PixelData(values, None, None, 1, is_lossy=frame.format.name.startswith("yuv"))


@contextmanager
def translate_video_errors(path: Path) -> Iterator[None]:
    av = import_extra("av", "video")
    with translate_errors(path):
        try:
            yield
        except av.FFmpegError:
            raise ValueError(
                "it is damaged, not a video, in an unsupported codec, or has frames of over "
                f"{MAX_FRAME_PIXELS // 10**6} megapixels"
            ) from None


def _refuse_url(*_: object) -> NoReturn:
    raise ValueError("it refers to another file")


@contextmanager
def _open_stream(path: Path) -> Iterator[Any]:
    """FFmpeg gets a file object, so it cannot take the name for a protocol."""
    av = import_extra("av", "video")
    options = {"options": DECODER_OPTIONS, "container_options": CONTAINER_OPTIONS}
    with path.open("rb") as file, av.open(file, "r", io_open=_refuse_url, **options) as container:
        stream = container.streams.best("video")
        if stream is None or stream.codec_context is None:
            raise ValueError("it has no video stream that can be decoded")
        stream.codec_context.options = dict(DECODER_OPTIONS)
        yield container, stream


def read_timing(path: Path) -> VideoTiming:
    """From the packets, without decoding. A header's frame count is often absent or wrong."""
    with translate_video_errors(path), _open_stream(path) as (container, stream):
        timestamps, key_timestamps, last = [], [], (-math.inf, 0)
        end_seconds = 0.0
        for packet in container.demux():
            if packet.pts is not None:
                end = (packet.pts + (packet.duration or 0)) * _to_fraction(packet.time_base)
                end_seconds = max(end_seconds, float(end))
            if packet.stream_index != stream.index:
                continue
            if packet.is_corrupt:
                raise ValueError("it is truncated or damaged")
            if packet.size and packet.is_keyframe:
                key_timestamps.append(packet.pts)
            # A stream that was cut starts with frames that depend on missing ones.
            if packet.size and key_timestamps and not packet.is_discard:
                timestamps.append(packet.pts)
                last = max(last, (packet.pts or 0, packet.duration or 0))
            if len(timestamps) > MAX_FRAME_COUNT:
                break
        validate_frame_size(path, (1, 1), len(timestamps))
        # The demuxer of Matroska ends a truncated file without an error.
        declared_seconds = (container.duration or 0) / MICROSECONDS
        is_short = end_seconds < MIN_DURATION_FRACTION * declared_seconds
        if is_short and container.format.name.startswith("matroska"):
            raise ValueError(f"it is truncated at {end_seconds:.1f} of {declared_seconds:.1f} s")
        aspect_ratio = _to_fraction(stream.sample_aspect_ratio) or Fraction(1)
        # AVI stores the order of decoding only.
        is_reordered = container.format.name == "avi" and stream.codec_context.has_b_frames
        if is_reordered or None in timestamps or len(set(timestamps)) < len(timestamps):
            rate = _to_fraction(stream.guessed_rate) or Fraction(DEFAULT_FRAME_RATE)
            return VideoTiming(np.arange(len(timestamps)), np.empty(0), 1 / rate, 1, aspect_ratio)
        shown = np.sort([timestamp for timestamp in timestamps if timestamp >= key_timestamps[0]])
        keyframes = np.unique(np.searchsorted(shown, key_timestamps))
        return VideoTiming(shown, keyframes, _to_fraction(stream.time_base), last[1], aspect_ratio)


def _to_fraction(value: Any) -> Fraction:
    return Fraction(value.numerator, value.denominator) if value else Fraction(0)


class VideoDecoder:
    """Decodes forward, and keeps the latest frames, as threads request them out of order."""

    def __init__(self, source: VideoSource) -> None:
        self.source, self.timing = source, read_timing(source.path)
        frame_limit = MAX_RECENT_BYTES // (3 * math.prod(source.size))
        capacity = max(1, min(3 * get_cpu_count() + 1, frame_limit))
        self._recent: deque[tuple[int, Any]] = deque(maxlen=capacity)
        self._lock, self._resources = threading.Lock(), ExitStack()
        weakref.finalize(self, self._resources.close)
        self._frames: Iterator[Any] | None = None
        self._last_index = -1

    def decode_frame(self, index: int) -> Any:
        with self._lock:
            if (frame := dict(self._recent).get(index)) is not None:
                return frame
            keyframe = int(self.timing.keyframes[self.timing.keyframes <= index].max(initial=0))
            if self._frames is None or index <= self._last_index or keyframe > self._last_index + 1:
                self._restart(keyframe)
            # Seeking is inexact in MPEG streams, so it may pass the keyframe.
            earlier = self.timing.keyframes[self.timing.keyframes < keyframe][-2:][:1]
            for start in (*earlier.tolist(), 0, None):
                if (frame := self._advance_to(index)) is not None:
                    return frame
                if start is not None:
                    self._restart(start)
            raise ValueError("it has frames that cannot be decoded")

    def _restart(self, keyframe: int) -> None:
        self._resources.close()
        container, stream = self._resources.enter_context(_open_stream(self.source.path))
        if keyframe:
            container.seek(int(self.timing.timestamps[keyframe]), stream=stream)
        self._frames, self._last_index = container.decode(stream), -1

    def _advance_to(self, index: int) -> Any:
        """None if the decoder passes `index` or ends."""
        frames, self._frames = self._frames, None  # unusable after an error
        for frame in frames or ():
            if self.timing.keyframes.size:
                self._last_index = int(self.timing.timestamps.searchsorted(frame.pts, "right")) - 1
            else:
                self._last_index += 1
            if self._last_index == index or not self._last_index % self.source.step:
                self._recent.append((self._last_index, frame))
            if self._last_index >= index:
                self._frames = frames
                return frame if self._last_index == index else None
        return None


_get_decoder = cache_reader(4)(VideoDecoder)


def open_video(path: Path, name: str) -> FrameSequence:
    frame_count = len(read_timing(path).timestamps)
    with translate_video_errors(path), _open_stream(path) as (container, stream):
        if (first := next(container.decode(stream), None)) is None:
            raise ValueError("it has no frame that can be decoded")
        is_deep_gray = first.format.name.startswith("gray") and first.format.components[0].bits > 8
        source = VideoSource(path, (first.height, first.width), not is_deep_gray)
        transform = _read_display_transform(first)
    frames = [replace(frame, transform=transform) for frame in list_frames(source, frame_count)]
    return FrameSequence("video", name, frames, [path])


def _read_display_transform(frame: Any) -> PlaneTransform:
    """The display matrix maps the stored (x, y) to (a x + c y, b x + d y)."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return PlaneTransform()
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        return PlaneTransform(True, b < 0, c < 0)
    return PlaneTransform(False, d < 0, a < 0)
