import json
from itertools import permutations, product

import nibabel
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

from ddb.ingestion.frames import nifti, spool
from ddb.ingestion.frames.sequences import open_sequence
from tests.support.frames import (
    SERIES_AFFINE,
    read_frames,
    sample_volume,
    write_class_table,
    write_nifti,
)
from tests.support.ingestion import index_dataset

AXIS_CODES = [
    "".join(codes) for axes in permutations(["LR", "AP", "SI"]) for codes in product(*axes)
]


def read_volume(path):
    return np.stack([frame.read_pixels().values for frame in open_sequence(path).frames])


@pytest.mark.parametrize("affine", [SERIES_AFFINE, np.diag([-1, -1, 1, 1])])
def test_all_48_axis_orders_give_the_same_frames(tmp_path, monkeypatch, affine):
    monkeypatch.setattr(spool, "CHUNK_BYTES", 130)  # several chunks, and a partial one
    volume = sample_volume()
    for codes in AXIS_CODES:
        path = write_nifti(tmp_path / f"{codes}.nii.gz", volume, affine, codes)
        assert_array_equal(read_volume(path), volume, codes)


def test_mask_is_aligned_by_its_affine(tmp_path):
    volume = sample_volume()
    cosine, sine = np.cos(0.3), np.sin(0.3)
    tilt = np.array([[1, 0, 0, 0], [0, cosine, -sine, 0], [0, sine, cosine, 0], [0, 0, 0, 1]])
    write_class_table(tmp_path)
    for index, codes in enumerate(AXIS_CODES[::5]):
        write_nifti(tmp_path / f"images/{index}.nii", volume, tilt @ SERIES_AFFINE, "SRA")
        write_nifti(tmp_path / f"masks/{index}_gt.nii.gz", volume % 3, tilt @ SERIES_AFFINE, codes)
    images, masks = read_frames(tmp_path)
    assert_array_equal(images, np.tile(volume, (10, 1, 1)))
    assert_array_equal(masks, np.array(images) % 3)


@pytest.mark.parametrize(
    "affine", [np.eye(4), SERIES_AFFINE * [1, -1, 1, 1], SERIES_AFFINE + np.eye(4, k=3)]
)
def test_mask_of_the_same_shape_on_another_grid_is_refused(tmp_path, affine):
    write_class_table(tmp_path)
    write_nifti(tmp_path / "images/a.nii.gz", sample_volume())
    write_nifti(tmp_path / "masks/a.nii.gz", sample_volume(high=3), affine)
    (problem,) = index_dataset(tmp_path).problems
    assert "another voxel grid" in problem
    assert "5x6x4 voxels of 0.8x0.5x3 mm, first voxel at (10, -20, 5), axes LPS" in problem


def test_mask_without_an_affine_is_refused(tmp_path):
    write_class_table(tmp_path)
    write_nifti(tmp_path / "images/a.nii.gz", sample_volume())
    (tmp_path / "masks").mkdir()
    tifffile.imwrite(tmp_path / "masks/a.tif", sample_volume(high=3), photometric="minisblack")
    assert "has no affine" in index_dataset(tmp_path).problems[0]


@pytest.mark.parametrize("image_class", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("byte_order", "<>")
def test_scaled_values_equal_those_of_nibabel(tmp_path, image_class, byte_order):
    header = image_class.header_class(endianness=byte_order)
    image = image_class(sample_volume() / 7 - 30, SERIES_AFFINE, header, dtype=np.int16)
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"text"))
    nibabel.save(image, path := tmp_path / "a.nii.gz")
    assert nibabel.load(path).dataobj.slope != 1
    assert_allclose(read_volume(path), nibabel.load(path).get_fdata().T, atol=1e-4)


def test_labels_that_the_writer_scaled_are_integers(tmp_path):
    labels = sample_volume(high=4)
    image = nibabel.Nifti1Image(labels.T.astype(float), SERIES_AFFINE, dtype=np.int16)
    nibabel.save(image, path := tmp_path / "a.nii")
    frames = open_sequence(path).frames
    assert_array_equal([frame.read_pixels(is_mask=True).values for frame in frames], labels)


def test_short_fourth_axis_is_bands_and_a_long_one_is_refused(tmp_path):
    volume = sample_volume(shape=(4, 6, 5, 2))
    assert_array_equal(
        read_volume(write_nifti(tmp_path / "a.nii", volume, axis_codes="IAL")), volume
    )
    write_nifti(tmp_path / "cine.nii", sample_volume(shape=(4, 6, 5, 30)))
    assert "holds 30 volumes" in index_dataset(tmp_path).problems[0]


def test_two_dimensions_and_rgb_voxels(tmp_path):
    colors = sample_volume(shape=(6, 5, 3), high=256, dtype=np.uint8)
    voxels = colors.view([(name, "u1") for name in "RGB"])[..., 0]
    nibabel.save(nibabel.Nifti1Image(voxels.T, np.diag([-1, -1, 1, 1])), tmp_path / "a.nii")
    assert_array_equal(read_volume(tmp_path / "a.nii"), [colors])


def test_rewritten_file_is_read_again(tmp_path):
    read_volume(write_nifti(tmp_path / "a.nii.gz", sample_volume(0)))
    volume = sample_volume(1, high=3)
    assert_array_equal(read_volume(write_nifti(tmp_path / "a.nii.gz", volume)), volume)


def write_nnunet_dataset(root, channel_names):
    root.mkdir(exist_ok=True)
    labels = {"background": 0, "organ": 1, "lesion": 2}
    description = {"channel_names": dict(enumerate(channel_names)), "labels": labels}
    (root / "dataset.json").write_text(json.dumps(description))


def test_nnunet_channel_files_are_bands(tmp_path):
    volume = sample_volume(shape=(4, 6, 5, 2))
    write_nnunet_dataset(tmp_path, ["T2", "ADC"])
    for channel, codes in enumerate(["RAS", "SLP"]):
        path = tmp_path / f"imagesTr/case_07_000{channel}.nii.gz"
        write_nifti(path, volume[..., channel], axis_codes=codes)
    write_nifti(tmp_path / "labelsTr/case_07.nii.gz", volume[..., 0] % 3)
    images, masks = read_frames(tmp_path)
    assert_array_equal(images, volume)
    assert_array_equal(masks, volume[..., 0] % 3)
    entry = index_dataset(tmp_path).splits["train"][1]
    assert (entry.name, entry.image.read_pixels().band_names) == ("case_07/000001", ("T2", "ADC"))
    path.unlink()
    assert "has 1 channel file(s)" in index_dataset(tmp_path).problems[0]


def test_each_file_of_a_case_is_decoded_once(tmp_path, monkeypatch):
    write_nnunet_dataset(tmp_path, list("abcde"))
    for channel in range(5):
        write_nifti(tmp_path / f"imagesTr/a_000{channel}.nii.gz", sample_volume(channel))
    write_nifti(tmp_path / "labelsTr/a.nii.gz", sample_volume(high=3))
    spools = []
    monkeypatch.setattr(nifti, "SliceSpool", lambda *a: spools.append(a) or spool.SliceSpool(*a))
    read_frames(tmp_path)
    assert len(spools) == 6


def test_four_digit_case_numbers_are_not_channels(tmp_path):
    write_nnunet_dataset(tmp_path, ["CT"])
    for case in range(2):
        write_nifti(tmp_path / f"imagesTr/amos_000{case}.nii.gz", sample_volume(case))
        write_nifti(tmp_path / f"labelsTr/amos_000{case}.nii.gz", sample_volume(case) % 3)
    images, masks = read_frames(tmp_path)
    assert_array_equal(images, [*sample_volume(0), *sample_volume(1)])
    assert_array_equal(masks, np.array(images) % 3)
