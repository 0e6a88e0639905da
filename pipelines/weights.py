"""Copy one file of pretrained weights into the pipeline: python -m pipelines.weights USE"""

from ddb.stages import run_stage

if __name__ == "__main__":
    run_stage("weights")
