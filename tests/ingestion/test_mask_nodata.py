import numpy as np
import pytest
import tifffile

from ddb.ingestion.class_tables.table_files import build_inline_table
from ddb.ingestion.decoding.mask_decoder import read_mask

GDAL_NODATA = 42113


@pytest.mark.parametrize(
    ("dtype", "nodata", "expected"),
    [("u1", 200, 255), ("i2", -9999, 255), ("f4", np.nan, 255), ("u1", 0, 0)],
)
def test_nodata_is_ignored_unless_the_table_lists_it(tmp_path, dtype, nodata, expected):
    values = np.array([[nodata, 1], [0, 1]], dtype)
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=[(GDAL_NODATA, "s", 0, str(nodata))])
    table = build_inline_table({"0": "field", "1": "water"}, "params.yaml")
    assert read_mask(tmp_path / "a.tif", table).labels.tolist() == [[expected, 1], [0, 1]]
