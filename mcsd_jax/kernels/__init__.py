"""Everything that differs by platform. Only speed and memory depend on it."""
