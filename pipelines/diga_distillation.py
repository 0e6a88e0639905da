"""Distill DiGA's model into a fresh student, if diga.distillation.enabled."""

from ddb.stages import run_stage

if __name__ == "__main__":
    run_stage("diga_distillation")
