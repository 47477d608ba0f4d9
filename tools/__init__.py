"""The tools. An install has each folder under `briskrl`, and a checkout under `tools`."""
