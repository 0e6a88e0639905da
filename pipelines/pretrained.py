"""Download the encoder's pretrained weights."""

from ddb.stages import run_stage

if __name__ == "__main__":
    run_stage("pretrained")
