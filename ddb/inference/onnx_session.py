"""ONNX Runtime sessions on the CPU."""

from pathlib import Path

import onnxruntime

FATAL_SEVERITY = 4  # lesser messages repeat an exception, or are about the optimizer


def create_session(
    model: Path | bytes, thread_count: int, use_arena: bool = True
) -> onnxruntime.InferenceSession:
    """With `use_arena`, the session retains the memory of its largest run."""
    onnxruntime.disable_telemetry_events()  # for a version without ORT_DISABLE_TELEMETRY
    options = onnxruntime.SessionOptions()
    options.log_severity_level = FATAL_SEVERITY
    options.intra_op_num_threads = thread_count
    options.enable_cpu_mem_arena = options.enable_mem_pattern = use_arena
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
