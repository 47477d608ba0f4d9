"""What all the tools use: errors, files, tables, processes, and loading a script."""
