# Part-of-speech tagging from each word and its spelling, which tells most about words that training never saw.
# Supply en_ewt-ud-dev.conllu and en_ewt-ud-test.conllu from https://github.com/UniversalDependencies/UD_English-EWT
# in <data_dir>/ud-english-ewt/. It trains on the small dev file.
seed: 1

parameters:
  data_dir: data

data:
  treebank:
    format: conllu
    train: ${data_dir}/ud-english-ewt/en_ewt-ud-dev.conllu
    validation: 5%
    test: ${data_dir}/ud-english-ewt/en_ewt-ud-test.conllu

pipeline:
  words: {type: tokens, inputs: form, lowercase: true}
  noisy: {type: word_noise, inputs: words, dropout: 0.25}
  embedded: {type: embedding, inputs: noisy, size: 64, dropout: 0.3}
  letters: {type: tokens, inputs: form, spell: 12}
  spelt: {type: spelling, inputs: letters, size: 128, kernel: 4, dropout: 0.3}
  both: {type: concat, inputs: [embedded, spelt]}
  states: {type: rnn, inputs: both, size: 128, bidirectional: true, dropout: 0.3}
  tags: {type: labels, inputs: upos}
  logits: {type: mlp, inputs: states, size: tags}
  loss: {type: cross_entropy, inputs: [logits, tags]}
  accuracy: {type: accuracy, inputs: [logits, tags]}
  prediction: {type: decode, inputs: logits}
  predictions: {type: export, inputs: [form, upos, prediction]}

training:
  epochs: 15
  batch_size: 16
  optimizer: {type: adam, lr: 5e-3}
  schedule: {type: linear}
  warmup: 50
  best: accuracy
