"""Download the large teachers' pretrained weights, if a round starts from them."""

from ddb.stages import run_stage

if __name__ == "__main__":
    run_stage("large")
