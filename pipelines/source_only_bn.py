"""Give source-only the target's batch-norm statistics, if final.choose is infomax."""

from ddb.stages import run_stage

if __name__ == "__main__":
    run_stage("source_only_bn")
