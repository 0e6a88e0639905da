"""The sections of params.yaml that belong to a stage, and to no component."""

from typing import Literal

from pydantic import Field

from ddb.core.base_config import BaseConfig


class OptionalStageConfig(BaseConfig):
    enabled: bool = False


class FinalConfig(BaseConfig):
    choose: Literal["estimate", "infomax", "last"] = "infomax"
    holdout_share: float = Field(0, ge=0, le=0.3)  # of each source's images

    def compares_candidates(self, is_generalization: bool) -> bool:
        """Domain generalization may not read target images, even to select a model."""
        return self.choose != "last" and not is_generalization
