"""Compare the edge model with the final one: python -m pipelines.edge_scores"""

from ddb.stages import run_stage

if __name__ == "__main__":
    run_stage("edge_scores")
