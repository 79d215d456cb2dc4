"""Helpers that deal with the operating system: the cache folder, timing, several hosts, locks and safe writes."""
