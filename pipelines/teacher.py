"""Train one teacher: python -m pipelines.teacher ROUND region|class"""

from ddb.stages import run_stage

if __name__ == "__main__":
    run_stage("teacher")
