import pickle
from concurrent.futures import ThreadPoolExecutor

import av
import cv2
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from ddb.core.errors import UserError
from ddb.ingestion.frames import video
from ddb.ingestion.frames.sequences import STRAY_VIDEO_NOTE, open_sequence
from ddb.ingestion.layouts import frame_expansion
from tests.support.frames import read_frames, sample_volume, write_class_table, write_video
from tests.support.ingestion import index_dataset


def sample_clip(count):
    return sample_volume(shape=(count, 16, 24, 3), high=256, dtype=np.uint8)


def draw_moving_bar(count):
    clip = np.zeros((count, 32, 64, 3), np.uint8)
    for index in range(count):
        clip[index, :, index : index + 8] = 255
    return clip


def test_lossless_video_and_mask_video(tmp_path):
    clip = sample_clip(5)
    write_video(tmp_path / "images/a.mp4", clip, "libx264rgb", [0, 10, 200, 240, 900], crf="0")
    write_video(tmp_path / "masks/a.mkv", clip[..., 0] % 3, "ffv1")
    write_class_table(tmp_path)
    images, masks = read_frames(tmp_path)
    assert_array_equal(images, clip)
    assert_array_equal(masks, clip[..., 0] % 3)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("a.mkv", "libx264"),
        ("a.avi", "libx264"),
        ("a.avi", "mpeg4"),
        ("a.m2ts", "libx264"),
        ("a.mpg", "mpeg2video"),
        ("a.wmv", "wmv2"),
    ],
)
def test_any_access_order_gives_the_frames_of_a_plain_decode(tmp_path, name, codec):
    options = {"g": "7"} | ({} if codec == "wmv2" else {"bf": "2"})
    path = write_video(tmp_path / name, draw_moving_bar(40), codec, **options)
    with av.open(path) as container:
        expected = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    frames = pickle.loads(pickle.dumps(open_sequence(path).frames))
    assert len(frames) == len(expected) == 40
    for index in np.random.default_rng(0).permutation(40):
        assert_array_equal(frames[index].read_pixels().values, expected[index], f"frame {index}")


def test_threads_decode_a_video_with_one_keyframe_once(tmp_path, monkeypatch):
    path = write_video(tmp_path / "a.mp4", draw_moving_bar(50), g="1000", sc_threshold="0")
    restarts, restart = [], video.VideoDecoder._restart
    monkeypatch.setattr(video.VideoDecoder, "_restart", lambda *a: restarts.append(restart(*a)))
    frames = open_sequence(path).frames
    with ThreadPoolExecutor(2) as pool:
        for start in range(0, 50, 2):
            list(pool.map(lambda frame: frame.read_pixels(), frames[start : start + 2][::-1]))
    assert len(restarts) == 1


@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_rotation_is_applied_as_opencv_does(tmp_path, degrees):
    clip = sample_clip(2)
    path = write_video(tmp_path / "a.mp4", clip, "libx264rgb", rotation=(degrees,), crf="0")
    frame = open_sequence(path).frames[0]
    assert_array_equal(frame.read_pixels().values, np.rot90(clip[0], degrees // 90))
    assert_array_equal(frame.read_pixels().values, cv2.VideoCapture(path).read()[1][..., ::-1])
    assert frame.read_size() == frame.read_pixels().values.shape[:2]


def test_mirrored_video(tmp_path):
    clip = sample_clip(2)
    path = write_video(tmp_path / "a.mp4", clip, "libx264rgb", rotation=(0, True), crf="0")
    assert_array_equal(open_sequence(path).frames[0].read_pixels().values, clip[0, :, ::-1])


def write_frame_masks(root, numbers, stem="frame_{:04d}"):
    (root / "masks/a").mkdir(parents=True)
    write_class_table(root)
    for number in numbers:
        Image.new("L", (24, 16), number % 3).save(root / f"masks/a/{stem.format(number)}.png")


def list_frame_numbers(root, **params):
    """The numbers of all frames that are read, and of those with a mask."""
    entries = index_dataset(root, **params).splits["train"]
    numbers = {int(entry.name[2:]): entry.mask for entry in entries}
    return list(numbers), [number for number, mask in numbers.items() if mask]


def test_frame_step_keeps_sparse_labels(tmp_path, monkeypatch):
    write_video(tmp_path / "images/a.mp4", sample_clip(12))
    write_frame_masks(tmp_path, [0, 7])
    assert list_frame_numbers(tmp_path) == (list(range(12)), [0, 7])
    assert list_frame_numbers(tmp_path, frame_step=5) == ([0, 5, 7, 10], [0, 7])
    monkeypatch.setattr(frame_expansion, "MAX_DEFAULT_FRAMES", 4)
    assert list_frame_numbers(tmp_path) == ([0, 3, 6, 7, 9], [0, 7])
    assert any("one frame in 3" in note for note in index_dataset(tmp_path).notes)


def test_masks_numbered_from_one(tmp_path):
    write_video(tmp_path / "images/a.mp4", sample_clip(6))
    write_frame_masks(tmp_path, range(1, 7))
    assert [mask[0, 0] for mask in read_frames(tmp_path)[1]] == [1, 2, 0, 1, 2, 0]
    assert list_frame_numbers(tmp_path, frame_step=3) == ([0, 3], [0, 3])


@pytest.mark.parametrize(
    ("numbers", "stem", "is_ambiguous"),
    [
        ([2, 4], "{:06d}", False),
        ([2, 4], "frame_{:06d}", False),
        ([2, 4], "{:04d}", True),
        ([1, 2, 3], "{:06d}", True),  # as `ffmpeg -vf fps=1` numbers every n-th frame
    ],
)
def test_sparse_masks_need_an_unambiguous_first_number(tmp_path, numbers, stem, is_ambiguous):
    write_video(tmp_path / "images/a.mp4", sample_clip(6))
    write_frame_masks(tmp_path, numbers, stem)
    problems = index_dataset(tmp_path).problems
    assert ["may count from 0" in problem for problem in problems] == [True] * is_ambiguous
    assert list_frame_numbers(tmp_path)[1] == numbers


def test_videos_among_photographs_are_skipped(tmp_path):
    """Without being opened, so neither PyAV nor a valid file is needed."""
    for directory in ("images", "masks"):
        (tmp_path / directory).mkdir()
    for name in "ab":
        Image.fromarray(sample_clip(1)[0]).save(tmp_path / f"images/{name}.jpg")
        Image.new("L", (24, 16), 1).save(tmp_path / f"masks/{name}.png")
    videos = [tmp_path / "images/a.mov", tmp_path / "images/flight.mp4"]
    for path in videos:
        path.write_bytes(b"not read")
    write_class_table(tmp_path)
    for root, labeled_count in ((tmp_path, 2), (tmp_path / "images", 0)):
        dataset = index_dataset(root)
        assert [entry.name for entry in dataset.list_entries()] == ["a.jpg", "b.jpg"]
        assert len(dataset.list_labeled("train")) == labeled_count
        assert dataset.notes[STRAY_VIDEO_NOTE] == list(map(str, videos))
        assert not dataset.problems and not dataset.unpaired

    for path in videos:
        write_video(path, sample_clip(3))
    assert len(index_dataset(tmp_path / "images", frame_step=1).list_entries()) == 8
    Image.new("L", (24, 16), 1).save(tmp_path / "masks/flight_0.png")
    assert len(index_dataset(tmp_path).list_labeled("train")) == 3


def test_mask_past_the_end_is_a_problem(tmp_path):
    write_video(tmp_path / "images/a.mp4", sample_clip(3))
    write_frame_masks(tmp_path, [0, 9])
    assert "past the 3 frames" in index_dataset(tmp_path).problems[0]


@pytest.mark.parametrize(
    "text",
    [
        "ffconcat version 1.0\nfile other.m2ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:1,\nother.m2ts\n",
    ],
)
def test_playlist_is_not_followed(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "other.m2ts", sample_clip(3))
    (tmp_path / "a.mp4").write_text(text)
    with pytest.raises(UserError, match="not a video"):
        open_sequence(tmp_path / "a.mp4")


def test_name_is_not_taken_for_a_protocol(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write_video(tmp_path / "a.mp4", sample_clip(3)).rename(tmp_path / "concat:b.mp4")
    assert len(open_sequence(path.relative_to(tmp_path)).frames) == 3
