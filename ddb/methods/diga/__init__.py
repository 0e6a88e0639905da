"""DiGA: warm-up, self-training and distillation."""
