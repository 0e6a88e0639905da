"""Train the class teacher alone, if self_training.enabled."""

from ddb.stages import run_stage

if __name__ == "__main__":
    run_stage("self_training")
