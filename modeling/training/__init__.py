"""What fine-tuning adds to a model: losses, adapters and resuming."""
