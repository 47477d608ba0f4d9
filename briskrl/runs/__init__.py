"""A run folder: its config, log, weights and script."""
