"""The parts of a layer: a file for each mixer, and for each feed-forward part."""
