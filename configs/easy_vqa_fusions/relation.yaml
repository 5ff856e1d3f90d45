# easy-VQA with a relation network over the 16 places of the maps.
extends: ../easy_vqa.yaml

pipeline:
  picture: null
  fused: {type: relation, inputs: [maps, asked.final], hidden: [64, 64]}
