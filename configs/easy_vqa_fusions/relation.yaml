# easy-VQA with a relation network over the 16 places of the maps.
extends: ../easy_vqa.yaml

pipeline:
  pooled: {type: relation, inputs: [maps, asked], hidden: [64, 64]}
  fused: null
  logits: {inputs: picture}

training:
  epochs: 30
