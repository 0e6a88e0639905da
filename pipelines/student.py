"""Distill one round's teachers: python -m pipelines.student ROUND"""

from ddb.stages import run_stage

if __name__ == "__main__":
    run_stage("student")
