# Which of six languages a sentence is in, from the TF-IDF of its character 1- to 3-grams.
# Supply a file for each language in <data_dir>/langid/, such as de.txt, with a sentence on each line. The scores in
# the docs are for 300 lines each of de, en, es, fr, it and nl from the test data of https://github.com/pemistahl/lingua-py
seed: 1

parameters:
  data_dir: data

data:
  sentences:
    format: lines
    train: ${data_dir}/langid/*.txt
    validation: 10%
    test: 20%

pipeline:
  grams: {type: bag_of_words, inputs: text, unit: characters, ngrams: [1, 2, 3], lowercase: true, weighting: tfidf}
  language: {type: labels, inputs: file}
  logits: {type: mlp, inputs: grams, size: language}
  loss: {type: cross_entropy, inputs: [logits, language]}
  accuracy: {type: accuracy, inputs: [logits, language]}
  prediction: {type: decode, inputs: logits}
  predictions: {type: export, inputs: [text, file, prediction]}

training:
  epochs: 10
  batch_size: 32
  optimizer: {type: adam, lr: 3e-2}
