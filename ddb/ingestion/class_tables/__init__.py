"""Class tables, which map mask values and colors to classes."""
