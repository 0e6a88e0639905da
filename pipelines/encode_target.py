"""Encode the target domain's training crops, if features.enabled."""

from ddb.stages import run_stage

if __name__ == "__main__":
    run_stage("encode_target")
