"""The functions that `ddb` exports for scripts and notebooks. The commands call them too."""
