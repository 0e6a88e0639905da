"""Apply the text files that list each split's images, as in Pascal VOC and MMSegmentation."""

from pathlib import Path

from ddb.core.text import read_text
from ddb.ingestion.dataset_index import IMAGES_WITHOUT_MASK, DatasetIndex
from ddb.ingestion.layouts.definitions import TRAIN_PATTERN, VAL_PATTERN
from ddb.ingestion.layouts.file_discovery import find_paths, normalize_name, normalize_stem

LISTED_WITHOUT_IMAGE = "names in a split's list without an image"


def apply_split_lists(root: Path, directory: str, dataset: DatasetIndex) -> None:
    """With a list of val images, those are val, and the list of train images limits the rest."""

    entries, dataset.splits["train"] = dataset.splits["train"], []
    # A list may give a name with its extension.
    stem_by_name = {normalize_name(entry.name): normalize_stem(entry.name) for entry in entries}

    def read_split_list(split: str) -> set[str]:
        files = find_paths(root, rf"{directory}/(?:{split})\.txt")
        lines = [line.strip() for _, path in files for line in read_text(path).splitlines()]
        names = (normalize_name(line.replace("\\", "/").strip('"')) for line in lines if line)
        return {stem_by_name.get(name, name) for name in names}

    train, val, test = map(read_split_list, (TRAIN_PATTERN + "|default", VAL_PATTERN, "test"))
    for entry in entries:
        key = normalize_stem(entry.name)
        if key in val:
            dataset.splits["val"].append(entry)
        if key in train or not (train or key in val or key in test):
            dataset.splits["train"].append(entry)
        elif key not in val:
            dataset.notes["skipped: in neither the train nor the val list"].append(str(entry.image))
    selected = {str(entry.image) for entry in dataset.list_entries()}
    without_mask = dataset.unpaired.pop(IMAGES_WITHOUT_MASK, [])
    if without_mask := [path for path in without_mask if path in selected]:
        dataset.unpaired[IMAGES_WITHOUT_MASK] = without_mask
    if missing := sorted((train | val) - {normalize_stem(entry.name) for entry in entries}):
        dataset.unpaired[LISTED_WITHOUT_IMAGE] = missing
