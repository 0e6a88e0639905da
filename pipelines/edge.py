"""Distill the final model into a small network: python -m pipelines.edge"""

from ddb.stages import run_stage

if __name__ == "__main__":
    run_stage("edge")
