"""The pyfunc wrapper of the final model. MLflow stores this file, so nothing is pickled."""

import base64
import binascii
import io
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel
from PIL import Image

import ddb
from ddb.core.errors import UserError


def decode_content(content: object) -> bytes:
    """MLflow decodes base64 in the `dataframe_*` payloads, but not in `inputs` or `instances`."""
    if isinstance(content, str):
        content = content.encode()
    if not isinstance(content, bytes | bytearray):
        raise UserError(f"an image must be a file's bytes, not {type(content).__name__}")
    # No image file is valid base64.
    with suppress(binascii.Error):
        return base64.b64decode(content.translate(None, b"\r\n"), validate=True)
    return bytes(content)


class SegmentationPyfuncModel(PythonModel):
    """Map encoded images to PNG masks of class indices, with the class name of each index."""

    def load_context(self, context: Any) -> None:
        model = ddb.load(context.artifacts["model"])
        first_target = next(iter(model.metadata.target_intensities), None)  # a request names none
        self.model = model.copy_with_options(target=first_target)

    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]
        # Without type hints, from which MLflow would derive a signature of its own.
        masks = []
        for number, content in enumerate(model_input["image"], start=1):
            with tempfile.TemporaryDirectory() as directory:
                try:
                    (path := Path(directory, f"image {number}")).write_bytes(
                        decode_content(content)
                    )
                    mask = self.model(path)
                except UserError as error:
                    message = str(error).replace(f"{directory}/", "")
                    raise MlflowException.invalid_parameter_value(message) from None
            Image.fromarray(mask).save(buffer := io.BytesIO(), "png")
            masks.append(buffer.getvalue())
        return model_input[[]].assign(mask=masks, classes=[list(self.model.classes) for _ in masks])


set_model(SegmentationPyfuncModel())
