"""Write the warm labels and first centroids of DiGA's self-training."""

from ddb.stages import run_stage

if __name__ == "__main__":
    run_stage("diga_labels")
