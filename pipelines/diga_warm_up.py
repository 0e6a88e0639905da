"""DiGA's warm-up, if diga.enabled."""

from ddb.stages import run_stage

if __name__ == "__main__":
    run_stage("diga_warm_up")
