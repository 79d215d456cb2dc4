"""Everything that differs between a CPU, a GPU and a TPU. Choices made here change only speed and memory use."""
