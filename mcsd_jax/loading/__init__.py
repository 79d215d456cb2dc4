"""Hub and Orbax files, to and from models."""
