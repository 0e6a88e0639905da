"""MLflow logging and model registration, through a persistent outbox."""
