"""What the framework loaders are made of. Each module imports its framework."""
