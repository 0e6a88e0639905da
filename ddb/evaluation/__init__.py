"""Segmentation metrics, label-free model selection and active learning."""
