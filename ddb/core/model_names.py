"""The names of a pipeline's models. A disabled stage imports this, so it imports no library."""

from collections.abc import Iterable
from typing import Literal

# Directories below outputs/.
PRETRAINED, SOURCE_ONLY, ORACLE, FINAL = "pretrained", "source_only", "oracle", "final"
LARGE, SOURCE_ONLY_BN, SELF_TRAINED = "large", "source_only_bn", "self_training"
SOURCE_FEATURES, TARGET_FEATURES = "features/source", "features/target"
STYLES, TRANSLATOR = "styles", "styles/cyclegan"
WARM_UP, SELF_TRAINING, DISTILLED = "diga/warm_up", "diga/self_training", "diga/distilled"
WARM_LABELS, DISTILLED_ENCODER = "diga/warm_labels", "diga/encoder"
EDGE, EDGE_ENCODER, EDGE_SCORES = "edge", "edge_encoder", "edge_scores"
TEACHER_PATHS = ("region", "class")

DigaMode = Literal["adaptation", "generalisation", "semi_supervised"]


def parse_round_number(name: str) -> int:
    return int(name[1:])


def sort_rounds(rounds: Iterable[str]) -> list[str]:
    return sorted(rounds, key=parse_round_number)


def flatten_model_name(model: str) -> str:
    """r1/student, as it is named in records and reports: r1_student."""
    return "translator" if model == TRANSLATOR else model.replace("/", "_")


def split_model_name(model: str) -> tuple[str, str]:
    """(student, r1), or (diga_warm_up, '')."""
    head, _, stage = model.partition("/")
    return (stage, head) if head[1:].isdigit() else (flatten_model_name(model), "")
