import os
import sys
from pathlib import Path

from tests.support.pipeline import run_command


def test_import_disables_telemetry_before_onnx_runtime_starts():
    script = (
        "import os, sys, ddb; "
        "print(os.environ.get('ORT_DISABLE_TELEMETRY'), 'onnxruntime' in sys.modules)"
    )
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": ""}
    output = run_command(Path(__file__).parents[2], sys.executable, "-c", script, env=environment)
    assert output.split() == ["1", "False"]
