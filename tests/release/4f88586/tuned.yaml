version: 1
target-model: target
draft-model: draft
dtype: float32
batch-size: 1
tree: none
