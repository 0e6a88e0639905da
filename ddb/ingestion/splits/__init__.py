"""Train and val splits: holdout, subsets, duplicates and leakage checks."""
