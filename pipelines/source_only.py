"""Train the baseline on source labels alone."""

from ddb.stages import run_stage

if __name__ == "__main__":
    run_stage("source_only")
