"""Name the variant, which is the set of parameter values that a run belongs to."""

import hashlib
import os
import subprocess
from typing import Any

from ddb.core.errors import UserError, format_truncated_list
from ddb.core.params_file import PARAMS_PATH, flatten_dict, parse_yaml, read_yaml
from ddb.core.paths import ProjectPaths


def read_committed_params(paths: ProjectPaths) -> dict[str, Any] | None:
    """The params.yaml that an experiment is based on; None if there is none to read."""
    revision = os.environ.get("DVC_EXP_BASELINE_REV", "HEAD")
    command = ["git", "show", f"{revision}:./{PARAMS_PATH}"]
    try:
        process = subprocess.run(command, cwd=paths.root, capture_output=True, check=True)
        return parse_yaml(process.stdout.decode("utf-8-sig"), PARAMS_PATH) or {}
    except (OSError, ValueError, subprocess.CalledProcessError, UserError):
        return None


def describe_param_changes(paths: ProjectPaths) -> str:
    """Summarize how params.yaml differs from the committed one, as in 'ckd.hard=false'."""
    if (committed := read_committed_params(paths)) is None:
        return ""
    previous = flatten_dict(committed)
    current = flatten_dict(read_yaml(paths.params))
    changed = [
        f"{key}={str(value).lower() if isinstance(value, bool) else value}"
        for key, value in current.items()
        if key not in previous or previous[key] != value
    ]
    changed += [f"~{key}" for key in previous if key not in current]
    return format_truncated_list(
        [change for change in changed if not change.startswith("runtime.")], 4
    )


def get_variant_tags(paths: ProjectPaths) -> dict[str, str]:
    changed = describe_param_changes(paths)[:500]
    # Each committed set of parameters is a baseline of its own.
    content = repr(sorted(item for item in read_yaml(paths.params).items() if item[0] != "runtime"))
    baseline = f"baseline-{hashlib.sha256(content.encode()).hexdigest()[:4]}"
    return {"variant": os.environ.get("DVC_EXP_NAME") or changed or baseline, "changes": changed}
