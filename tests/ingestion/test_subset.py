import pytest

from ddb.core.errors import UserError
from ddb.ingestion.config import DatasetConfig, TargetConfig
from ddb.ingestion.layouts.scanner import scan_dataset
from ddb.ingestion.prepare import select_role_splits
from ddb.ingestion.synthetic import SyntheticConfig, write_synthetic_dataset


@pytest.fixture
def select_image_names(tmp_path):
    write_synthetic_dataset(SyntheticConfig(look="day", train=10, val=2, seed=0), tmp_path)

    def select_names(config_class=DatasetConfig, split="train", **settings):
        params = config_class(path=str(tmp_path), **settings)
        return [
            entry.image.name
            for entry in select_role_splits(scan_dataset(params), params).splits[split]
        ]

    return select_names


def test_train_share_subsets_are_nested_and_val_is_unchanged(select_image_names):
    tenth, third = select_image_names(train_share=0.1), select_image_names(train_share=0.3)
    assert (len(tenth), len(third)) == (1, 3) and set(tenth) < set(third)
    assert len(select_image_names(TargetConfig, "val", train_share=0.1)) == 2


def test_train_list_accepts_paths_with_or_without_extension(select_image_names, tmp_path):
    first, second, third = select_image_names()[3:6]
    lines = [
        f"train\\images\\{first} ",
        "",
        f"train/images/{second[:-4]}",
        f"./train/images/{third}",
    ]
    (tmp_path / "few.txt").write_text("\r\n".join(lines), "utf-8-sig")
    assert select_image_names(train_list="few.txt") == [first, second, third]
    (tmp_path / "few.txt").write_text("nowhere.png")
    with pytest.raises(UserError, match=r"few\.txt: no train image.* nowhere\.png"):
        select_image_names(train_list="few.txt")
    with pytest.raises(UserError, match="put that file into"):
        select_image_names(train_list=f"../{tmp_path.name}/few.txt")
