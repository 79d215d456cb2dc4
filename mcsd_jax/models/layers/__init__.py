"""The parts of a layer: a file for each mixer, such as attention, and for each feed-forward part."""
