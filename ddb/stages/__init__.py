"""One function per stage of the pipeline. The scripts in pipelines/ import only `run_stage`."""

from ddb.stages.dispatch import run_stage

__all__ = ["run_stage"]
