# A language model of characters. The loss is in nats a character, on the last tenth of the text.
# Supply data/tinyshakespeare/input.txt of https://github.com/karpathy/char-rnn as <data_dir>/tiny-shakespeare/input.txt.
seed: 1

parameters:
  data_dir: data

data:
  plays:
    format: windows
    size: 100
    train: ${data_dir}/tiny-shakespeare/input.txt
    validation: 2%
    test: last 10%

pipeline:
  characters: {type: tokens, inputs: text, unit: characters}
  target: {like: characters, inputs: next}
  embedded: {type: embedding, inputs: characters, size: 64, std: 1}
  states: {type: rnn, inputs: embedded, size: 256}
  logits: {type: mlp, inputs: states, size: target}
  loss: {type: cross_entropy, inputs: [logits, target]}
  perplexity: {type: perplexity, inputs: [logits, target]}

training:
  epochs: 4
  batch_size: 16
  optimizer: {type: adamw, lr: 8e-3, weight_decay: 0.1}
  schedule: {type: linear}
  warmup: 50
