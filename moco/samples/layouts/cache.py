from moco.samples.cache import cache_folder  # noqa: F401
