"""Train the CycleGAN, if DiGA or a bridge uses it."""

from ddb.stages import run_stage

if __name__ == "__main__":
    run_stage("translator")
