"""What every stage script calls. It imports little, so that a disabled stage ends quickly."""

import sys

from ddb.config.registry import STAGES
from ddb.core.errors import exit_on_user_error
from ddb.core.paths import ProjectPaths
from ddb.stages.switches import read_switch, write_disabled_outputs
from ddb.startup import collect_garbage_rarely


def run_stage(name: str) -> None:
    """Run the stage `name` of the registry, with this process's command-line arguments."""
    collect_garbage_rarely()
    spec, paths = STAGES[name], ProjectPaths.from_environment()
    with exit_on_user_error("close other programs"):
        if spec.is_enabled and not read_switch(paths, spec):
            write_disabled_outputs(paths, spec, "params.yaml does not enable this stage.")
            return
        from ddb.stages.fork_client import connect_to_server, run_on_server

        if connection := connect_to_server(name):
            sys.exit(run_on_server(connection, name))
    from ddb.stages.entry import execute_stage

    execute_stage(spec)
