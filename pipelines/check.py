"""Validate params.yaml, and fingerprint each stage's code."""

from ddb.stages import run_stage

if __name__ == "__main__":
    run_stage("check")
