"""Generate one synthetic dataset: python -m pipelines.generate NAME"""

from ddb.stages import run_stage

if __name__ == "__main__":
    run_stage("generate")
