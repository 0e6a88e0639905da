from ddb.ingestion.config import DatasetConfig
from ddb.ingestion.layouts.scanner import scan_dataset
from ddb.ingestion.sample_reader import SampleReader


def index_dataset(root, **params):
    return scan_dataset(DatasetConfig(path=str(root), **params))


def read_sample(dataset_index, entry):
    return SampleReader.from_index(dataset_index)(entry)


def get_class_names(row, table):
    return [None if index == 255 else table.classes.names[index] for index in row]
