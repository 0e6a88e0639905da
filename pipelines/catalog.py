"""Match the classes of the prepared datasets."""

from ddb.stages import run_stage

if __name__ == "__main__":
    run_stage("catalog")
