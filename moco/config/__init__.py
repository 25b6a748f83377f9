"""Settings, and how they are resolved. Nothing here imports torch."""
