import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

from ddb.core.errors import UserError
from ddb.ingestion.frames.sequences import open_sequence
from tests.support.frames import read_frames, sample_volume, write_class_table, write_nifti
from tests.support.ingestion import index_dataset

STACK = sample_volume(shape=(5, 6, 7), dtype=np.uint16)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"metadata": None},
        {"compression": "zlib", "predictor": True},
        {"bigtiff": True, "tile": (16, 16)},
        {"byteorder": ">"},
        {"imagej": True},  # tifffile declares five channels
        {"imagej": True, "metadata": {"axes": "ZYX"}, "truncate": True},
        {"ome": True, "metadata": {"axes": "TYX"}},
    ],
)
def test_pages_are_frames(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", STACK, **options)
    assert_array_equal(read_frames(tmp_path)[0], STACK)


def test_pages_that_were_written_one_by_one(tmp_path):
    for page in STACK:
        tifffile.imwrite(tmp_path / "a.tif", page, append=True)
    colors = sample_volume(shape=(2, 6, 7, 3), high=256, dtype=np.uint8)
    first, second = map(Image.fromarray, colors)
    first.save(tmp_path / "b.tif", save_all=True, append_images=[second], compression="tiff_lzw")
    images, _ = read_frames(tmp_path)
    assert_array_equal(images[:5], STACK)
    assert_array_equal(images[5:], colors)


@pytest.mark.parametrize(
    ("kind", "axes"), [("imagej", "ZCYX"), ("imagej", "TZCYX"), ("ome", "CZYX"), ("imagej", "CYX")]
)
def test_channels_are_bands(tmp_path, kind, axes):
    lengths = {"T": 2, "Z": 3, "C": 2, "Y": 6, "X": 7}
    values = sample_volume(shape=[lengths[axis] for axis in axes], dtype=np.uint16)
    metadata = {"axes": axes} | ({"Channel": {"Name": ["DAPI", "GFP"]}} if kind == "ome" else {})
    tifffile.imwrite(
        tmp_path / "a.tif", values, photometric="minisblack", metadata=metadata, **{kind: True}
    )
    expected = np.moveaxis(values, axes.index("C"), -1).reshape(-1, 6, 7, 2)
    assert_array_equal(read_frames(tmp_path)[0], expected)
    names = open_sequence(tmp_path / "a.tif").frames[0].read_pixels().band_names
    assert names == (("DAPI", "GFP") if kind == "ome" else (None, None))


@pytest.mark.parametrize(("kind", "labels"), [("ome", {}), ("imagej", {"Labels": list("abcde")})])
def test_five_declared_channels_are_bands(tmp_path, kind, labels):
    tifffile.imwrite(tmp_path / "a.tif", STACK, metadata={"axes": "CYX", **labels}, **{kind: True})
    assert_array_equal(read_frames(tmp_path)[0], [np.moveaxis(STACK, 0, -1)])


@pytest.mark.parametrize(("band_count", "compression"), [(2, None), (5, None), (13, "zlib")])
def test_array_with_bands_last_is_one_image(tmp_path, band_count, compression):
    values = sample_volume(shape=(40, 33, band_count), dtype=np.uint16)
    labels = np.uint8(values[..., 0] % 3)
    for directory, array in (("images", values), ("masks", labels)):
        (tmp_path / directory).mkdir()
        tifffile.imwrite(tmp_path / directory / "a.tif", array, compression=compression)
    write_class_table(tmp_path)
    images, masks = read_frames(tmp_path)
    assert_array_equal(images, [values])
    assert_array_equal(masks, [labels])


def test_channel_of_another_size_is_a_user_error(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, STACK, ome=True, compression="zlib", metadata={"axes": "CYX"})
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages[1].aspage().tags["ImageLength"].overwrite(5)
    with pytest.raises(UserError, match="channels differ in size"):
        open_sequence(path).frames[0].read_pixels()


def test_masks_as_a_stack_a_volume_and_numbered_images(tmp_path):
    labels = np.uint8(STACK % 3)
    write_class_table(tmp_path)
    for directory in ("images", "masks/c"):
        (tmp_path / directory).mkdir(parents=True)
    for name in "abcd":
        tifffile.imwrite(tmp_path / f"images/{name}.tif", STACK)
    tifffile.imwrite(tmp_path / "masks/a.tif", labels)
    write_nifti(tmp_path / "masks/b.nii.gz", labels, np.diag([-1, -1, 1, 1]))
    for number, plane in enumerate(labels):
        Image.fromarray(plane).save(tmp_path / f"masks/c/{number}.png")
        Image.fromarray(plane).save(tmp_path / f"masks/d_z{number:03d}.png")
    assert_array_equal(read_frames(tmp_path)[1], np.tile(labels, (4, 1, 1)))

    tifffile.imwrite(tmp_path / "masks/a.tif", labels[:2])
    write_nifti(tmp_path / "masks/b.nii.gz", labels, np.eye(4))
    first, second = index_dataset(tmp_path).problems
    assert "has 2 frame(s)" in first
    assert "has no position" in second
