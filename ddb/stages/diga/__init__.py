"""The DVC stages of DiGA."""
