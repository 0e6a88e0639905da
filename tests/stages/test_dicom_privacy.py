"""No patient field of a DICOM dataset reaches any output of a whole pipeline."""

import gzip
import hashlib
import logging
import os
from pathlib import Path

import cv2
import numpy as np
import pytest

from tests.support.frames import write_class_table, write_nifti, write_series
from tests.support.pipeline import read_mlflow_runs, read_summary, run_pipeline_in_process

FIELDS = {
    "PatientName": "Zyxwarth^Quilla",
    "PatientBirthDate": "19470311",
    "PatientAddress": "Vorplethorpe",
    "InstitutionName": "Grandlewick",
    "AccessionNumber": "QZACCESSION",
    "SeriesDescription": "Thrumblefort",
    "StudyInstanceUID": "1.2.3.98765432123",
}


def write_hospital(root, seed):
    rng = np.random.default_rng(seed)
    for patient in range(3):
        volume = cv2.resize(rng.uniform(0, 2000, (6, 6, 3)), (64, 64)).T.astype(np.int16)
        fields = {"PatientID": f"QZPATIENT{seed}{patient}", "RescaleIntercept": -1000, **FIELDS}
        write_series(root / f"images/{patient}", volume, RescaleSlope=1, **fields)
        write_nifti(root / f"masks/{patient}.nii.gz", np.uint8(volume // 700))
    write_class_table(root)


@pytest.mark.slow
def test_patient_fields_reach_no_output(ddb, project, tmp_path, caplog, recwarn):
    caplog.set_level(logging.INFO)
    for seed, name in enumerate(("first", "second")):
        write_hospital(tmp_path / name, seed)
    root = project("--source", "first", "--target", "second", "--set=data.scale.short=64")
    run_pipeline_in_process(root)
    assert "final" in read_summary(root)
    assert read_mlflow_runs(root)[1]
    texts, model = [], root / "outputs/final"
    for command in (
        ["check", "first"],
        ["predict", model, "second/images", "--out=out", "--overlays", "--confidence"],
        ["evaluate", model, "second", "--json=score.json"],
        ["rank", model, model, "--images=second"],
    ):
        succeeded, output = ddb(*command)
        assert succeeded, output
        texts.append(output)
    texts += [caplog.text, *(str(warning.message) for warning in recwarn)]

    contents = {"the messages": "".join(texts).encode()}
    for directory, _, names in os.walk(tmp_path):  # it does not follow the project's data links
        for path in (Path(directory, name) for name in names if not name.endswith(".dcm")):
            content = path.read_bytes()
            contents[path] = gzip.decompress(content) if path.suffix == ".gz" else content
    assert {root / "mlflow.db", root / "reports/index.html"} <= contents.keys()
    assert tmp_path / "out/masks/0.nii.gz" in contents
    digest = hashlib.sha256(ascii(("PatientID", "QZPATIENT00")).encode()).hexdigest()
    secrets = [text.encode() for text in ("Zyxwarth", "QZPATIENT", digest[:16], *FIELDS.values())]
    assert [key for key, content in contents.items() if any(s in content for s in secrets)] == []
