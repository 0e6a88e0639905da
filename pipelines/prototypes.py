"""Compute one teacher's prototypes: python -m pipelines.prototypes ROUND region|class"""

from ddb.stages import run_stage

if __name__ == "__main__":
    run_stage("prototypes")
