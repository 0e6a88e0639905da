"""Register outputs/final in MLflow."""

from ddb.stages import run_stage

if __name__ == "__main__":
    run_stage("register")
