"""DiGA's self-training, with its refresh of the labels."""

from ddb.stages import run_stage

if __name__ == "__main__":
    run_stage("diga_self_training")
