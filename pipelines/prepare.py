"""Prepare one dataset: python -m pipelines.prepare sources|targets NAME"""

from ddb.stages import run_stage

if __name__ == "__main__":
    run_stage("prepare")
