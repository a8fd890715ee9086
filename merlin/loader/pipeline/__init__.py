"""Carries out the plan: threads that read, mix and transform ahead of the training loop."""
