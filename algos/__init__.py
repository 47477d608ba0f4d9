"""BriskRL's scripts. Each stands alone; this file only makes them importable."""
