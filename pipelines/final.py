"""Select a model without target labels, and copy it to outputs/final."""

from ddb.stages import run_stage

if __name__ == "__main__":
    run_stage("final")
