# Spam or not, from the sentence vectors of a frozen MiniLM. Needs the extra `pretrained`.
# Data: the file SMSSpamCollection (Almeida and Gómez Hidalgo), from https://archive.ics.uci.edu/dataset/228, in
# sms-spam/ under data_dir.
seed: 1

parameters:
  data_dir: data

data:
  messages:
    format: tsv
    columns: [kind, text]
    quote: none
    group: text  # some messages repeat
    train: $data_dir/sms-spam/SMSSpamCollection
    validation: 10%
    test: 20%

pipeline:
  pieces: {type: pretrained_tokens, inputs: text, model: sentence-transformers/all-MiniLM-L6-v2}
  meaning: {type: pretrained, inputs: pieces, freeze: true}
  target: {type: labels, inputs: kind}
  logits: {type: mlp, inputs: meaning, hidden: [256], dropout: 0.5, size: target}
  loss: {type: cross_entropy, inputs: [logits, target]}
  accuracy: {type: accuracy, inputs: [logits, target]}
  prediction: {type: decode, inputs: logits}
  predictions: {type: export, inputs: [text, kind, prediction]}

training:
  epochs: 15
  optimizer: {type: adam, lr: 3e-3}
  schedule: cosine
