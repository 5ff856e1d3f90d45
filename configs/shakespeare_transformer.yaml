# The language model of shakespeare_lstm.yaml, which says what file to supply, with a transformer and tied embeddings.
extends: shakespeare_lstm.yaml

data:
  plays: {size: 64}

pipeline:
  embedded: {size: 128, std: 0.1}
  states: {type: transformer, layers: 3, heads: 4, causal: true}
  logits: {type: unembed, embedding: embedded}

training:
  epochs: 2
  optimizer: {lr: 3e-3}
  warmup: 100
