import pytest

from ddb.core.errors import UserError
from ddb.ingestion.class_tables.table_files import read_class_csv


def parse_table(tmp_path, content):
    (tmp_path / "classes.csv").write_bytes(
        content.encode() if isinstance(content, str) else content
    )
    return read_class_csv(tmp_path / "classes.csv")


@pytest.mark.parametrize(
    "content",
    [
        "name,value\nsky,0\nrue é,7\nignore,255\n",
        "\ufeffname,value\r\nsky,0\r\nrue é,7\r\nignore,255",
        "name,value\rsky,0\rrue e\u0301,7\rignore,255",
        "sep=;\nName;Value\nsky;0\nrue é;7,0\nIgnore;255\n;\n",
        "NAME\tVALUE\nsky\t0\nrue\u00a0é\t007\nIGNORE\t255\n",
        ' name , value \n\n "sky" , 0 \n,\n rue  é , 7.0\nignore,255\n\n',
        "My classes,,\n,,\nPixel Value,Class,notes\n0,sky,blue\n7,rue é,\n255,ignore,\n",
        "name,value,,\nsky,0,,\nrue é,7,,\nname,value,,\nignore,255,,\n",
    ],
)
def test_value_table_parses_from_equivalent_csv_dialects(tmp_path, content):
    table = parse_table(tmp_path, content)
    assert (table.classes.names, table.values) == (["sky", "rue é"], {0: 0, 7: 1, 255: 255})


@pytest.mark.parametrize(
    "content",
    [
        "name,color\nsky,#4682B4\n",
        "Name;Colour\nsky;4682b4\n",
        'name,color\nsky,"(70, 130, 180)"\n',
        "name,color\nsky,70,130,180\n",
        "name,r,g,b\nsky,70,130,180\n",
    ],
)
def test_color_table_parses_from_equivalent_color_formats(tmp_path, content):
    assert parse_table(tmp_path, content).colors == {0x4682B4: 0}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header"),
        ("sky,0\n", "no header with both columns; make its first line"),
        ("name,value\n", "lists no classes"),
        ("name,value\nsky,zero\n", "line 2: 'zero' is not a mask value"),
        ("name;value\nsky;1.000\n", "'1.000' is not a mask value"),
        ("name,value\nsky,-40000\n", "'-40000' is not a mask value"),
        ("name,value\nsky\n", "line 2 needs both"),
        ("name,value\ncar, bus,3\n", "line 2 has more cells"),
        ("name,value\nsky,1\nsea,1\n", "gives 1 to both 'sky' and 'sea'"),
        ("name,color\nsky,blue\n", "'blue' is not a color"),
        ("name,value\nrue é,1\n".encode("cp1252"), "not UTF-8"),
        ("name,value\nsky,1\n".encode("utf-16"), "not UTF-8"),
        (
            "name,value\n" + "".join(f"c{index},{index}\n" for index in range(256)),
            "more than 255 classes",
        ),
    ],
)
def test_invalid_table_error_names_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        parse_table(tmp_path, content)
