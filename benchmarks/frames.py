"""CPU time and peak memory at 100 and 1,000 frames: python -m benchmarks.frames [FORMAT...]

`check` decodes every frame as `ddb check` does. `predict` is `ddb predict` with a network input of
32 pixels, so that reading and writing are a large part of it. Start-up is not counted in the time.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import av
import cv2
import nibabel
import numpy as np
import pydicom
import tifffile

from benchmarks.results import record_results
from benchmarks.synthetic_files import SMALL_MODEL, write_model

FRAME_COUNTS, SIDE = (100, 1000), 256
# (imports, the measured statement)
COMMANDS = {
    "check": (
        "from ddb.ingestion.dataset_view import load_dataset\n"
        "from ddb.ingestion.validation import validate_dataset\n"
        "import av, nibabel, pydicom, rasterio, tifffile",
        "assert not validate_dataset(load_dataset('data').dataset_index).problems",
    ),
    "predict": (
        "from ddb.cli.predict import run_predict\nimport timm, segmentation_models_pytorch",
        "run_predict(Path('../model'), Path('data'), Path('out'), False, False, {})",
    ),
}
# Unlike ru_maxrss, VmHWM does not include the memory of the parent process.
SCRIPT = """
import json, re, time
from pathlib import Path
{}
start = time.process_time()
{}
peak = int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024
print(json.dumps(dict(cpu_seconds=round(time.process_time() - start, 2), peak_mb=peak // 10**6)))
"""


def sample_volume(frame_count: int) -> np.ndarray:
    """(N, SIDE, SIDE) uint16: a moving pattern of 12 bits, with noise."""
    rng = np.random.default_rng(0)
    pattern = cv2.resize(rng.uniform(0, 4000, (8, 8)), (SIDE, SIDE)).astype(np.uint16)
    volume = rng.integers(16, size=(frame_count, SIDE, SIDE), dtype=np.uint16)
    for index, plane in enumerate(volume):
        plane += np.roll(pattern, index, axis=1)
    return volume


def write_dicom_series(directory: Path, volume: np.ndarray) -> None:
    for index, plane in enumerate(volume):
        dataset = pydicom.Dataset()
        dataset.SOPClassUID, dataset.SeriesInstanceUID = pydicom.uid.CTImageStorage, "1.2"
        dataset.ImagePositionPatient = [0, 0, index]
        dataset.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
        dataset.set_pixel_data(plane, "MONOCHROME2", 16)
        dataset.save_as(directory / f"{index}.dcm", enforce_file_format=True)


def write_nifti(directory: Path, volume: np.ndarray) -> None:
    """The worst case: the slice axis is the fastest one, so each slice spans the whole file."""
    affine = np.eye(4)[[1, 2, 0, 3]]
    nibabel.save(nibabel.Nifti1Image(volume, affine), directory / "volume.nii.gz")


def write_tiff_stack(directory: Path, volume: np.ndarray) -> None:
    tifffile.imwrite(directory / "stack.tif", volume, compression="zlib")


def write_video(directory: Path, volume: np.ndarray) -> None:
    """The worst case: one keyframe, so that seeking does not help."""
    with av.open(directory / "clip.mp4", "w") as container:
        options = {"g": str(len(volume)), "sc_threshold": "0", "preset": "veryfast"}
        stream = container.add_stream("libx264", 25, options, width=SIDE, height=SIDE)
        for plane in volume:
            frame = av.VideoFrame.from_ndarray((plane >> 4).astype(np.uint8), "gray")
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


WRITERS: dict[str, Callable[[Path, np.ndarray], None]] = {
    "dicom": write_dicom_series,
    "nifti": write_nifti,
    "tiff": write_tiff_stack,
    "video": write_video,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        write_model(Path(temporary, "model"), SMALL_MODEL, 3, short=32)
        for file_format in sys.argv[1:] or WRITERS:
            for count in FRAME_COUNTS:
                directory = Path(temporary, f"{file_format}_{count}")
                (directory / "data").mkdir(parents=True)
                WRITERS[file_format](directory / "data", sample_volume(count))
                for name, parts in COMMANDS.items():
                    command = [sys.executable, "-c", SCRIPT.format(*parts)]
                    output = subprocess.check_output(command, cwd=directory, text=True)
                    usage = json.loads(output.splitlines()[-1])
                    record_results({f"{name}_{file_format}_{count}_frames": usage})
