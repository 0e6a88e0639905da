"""Write reports/ and the summary run."""

from ddb.stages import run_stage

if __name__ == "__main__":
    run_stage("report")
