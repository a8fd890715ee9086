"""What the framework loaders are made of. Each folder imports its framework."""
