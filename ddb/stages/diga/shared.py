"""The config and the translator that DiGA's stages have in common."""

from typing import NamedTuple

from ddb.core.model_names import TRANSLATOR, DigaMode
from ddb.core.params_file import StageConfig
from ddb.core.paths import ProjectPaths
from ddb.methods.diga.config import DigaSharedConfig, needs_translator
from ddb.models.cyclegan import Translator, load_translator


class SharedInputs(NamedTuple):
    mode: DigaMode
    config: DigaSharedConfig
    translator: Translator | None

    @property
    def input_names(self) -> list[str]:
        """The directories below outputs/ that were read."""
        return [TRANSLATOR] * (self.translator is not None)


def load_shared_inputs(config: StageConfig, paths: ProjectPaths) -> SharedInputs:
    mode: DigaMode = config.read("diga.mode", DigaMode)  # type: ignore[arg-type]
    shared = config.read("diga.shared", DigaSharedConfig)
    translator = (
        load_translator(paths.outputs / TRANSLATOR) if needs_translator(mode, shared) else None
    )
    return SharedInputs(mode, shared, translator)
