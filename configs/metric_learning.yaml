# Embeds digits so that those of one class lie close together, and scores the embedding by retrieval.
# The data is built in: see digits.yaml for its source.
seed: 1

data:
  digits:
    train: builtin:digits  # columns: image, digit
    validation: 10%
    test: 20%

pipeline:
  pixels: {type: image, inputs: image, max_value: 16}
  flat: {type: flatten, inputs: pixels}
  embedding: {type: mlp, inputs: flat, hidden: [128], size: 16}
  identity: {type: identities, inputs: digit}
  loss: {type: triplet, inputs: [embedding, identity], margin: soft}
  map: {type: retrieval_map, inputs: [embedding, identity]}
  rank_1: {type: rank_k, inputs: [embedding, identity], k: 1}
  embeddings: {type: export, inputs: [digit, embedding]}

training:
  epochs: 20
  batch_size: 32  # 8 digits, with 4 images of each
  balance: digit
  rows_per_class: 4
  optimizer: {type: adam, lr: 5e-3}
  schedule: cosine
  best: map
