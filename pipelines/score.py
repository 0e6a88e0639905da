"""Score one entry of `scores`: python -m pipelines.score NAME"""

from ddb.stages import run_stage

if __name__ == "__main__":
    run_stage("score")
