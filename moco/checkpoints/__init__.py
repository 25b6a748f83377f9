"""Stored weights: our format, other programs' files, public weights by name, and exports."""
