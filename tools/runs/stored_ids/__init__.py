"""Installed as briskrl.bench, for the ids in stored runs."""
