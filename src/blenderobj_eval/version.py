__version__ = "0.3.0"

# The last release that changed the result of a cached task. Later releases reuse its cache entries.
TASK_CACHE_VERSION = "0.2.0"
