"""The HTML report and the summary tables."""
