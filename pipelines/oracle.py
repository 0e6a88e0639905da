"""Train the upper bound on target labels, if oracle.enabled."""

from ddb.stages import run_stage

if __name__ == "__main__":
    run_stage("oracle")
