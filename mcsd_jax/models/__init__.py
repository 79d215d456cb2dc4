"""Language models: the protocol, the cache, and one transformer that serves every family."""
