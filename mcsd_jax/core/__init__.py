"""What everything else is made of: trees, proposals, sampling, keys and sharding."""
