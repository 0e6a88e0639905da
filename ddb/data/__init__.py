"""Prepared datasets, and the samplers that crop training batches from them."""
