"""From a config to runners that are ready: loading, sizing the cache, and warming up."""
