"""A trained policy: load, evaluate and export."""
