# easy-VQA with attention over the maps, driven by the question.
extends: ../easy_vqa.yaml

pipeline:
  picture: {type: attend, inputs: [maps, asked.final], hidden: 64, heads: 2}
