"""Domain adaptation methods. Each yields the losses of one training step."""
