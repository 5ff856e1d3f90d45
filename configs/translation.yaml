# English to French with attention. No English sentence is in two splits, though many have several translations.
# Supply <data_dir>/tatoeba-eng-fra/fra.txt, with English, a tab and French on each line: the first two columns of
# fra.txt in https://www.manythings.org/anki/fra-eng.zip. The scores in the docs are for 7,000 random pairs with at
# most six English words.
seed: 1

parameters:
  data_dir: data

data:
  pairs:
    format: tsv
    columns: [english, french]
    quote: none
    train: ${data_dir}/tatoeba-eng-fra/fra.txt
    validation: 3%
    test: 10%
    group: english

pipeline:
  words: {type: tokens, inputs: english, lowercase: true}
  noisy: {type: word_noise, inputs: words, dropout: 0.05}
  embedded: {type: embedding, inputs: noisy, size: 192, dropout: 0.3}
  states: {type: rnn, inputs: embedded, size: 128, bidirectional: true, dropout: 0.3}
  target: {type: tokens, inputs: french, end: true}
  logits: {type: decoder, inputs: [target, states, states.final], size: 192, dropout: 0.3}
  loss: {type: cross_entropy, inputs: [logits, target], smoothing: 0.1}

  translation: {type: generate, inputs: [states, states.final], decoder: logits, beam: 4, max_length: 20}
  reference: {type: tokens, inputs: french, unit: bytes}
  bleu: {type: bleu, inputs: [translation, reference]}
  translations: {type: export, inputs: [english, french, translation]}

training:
  epochs: 12
  batch_size: 64
  similar_lengths: true
  optimizer: {type: adamw, lr: 6e-3, weight_decay: 0.1}
  schedule: {type: linear}
  warmup: 100
  validate_every: 400
  best: bleu
