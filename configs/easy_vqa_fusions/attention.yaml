# easy-VQA with attention over the maps, driven by the question.
extends: ../easy_vqa.yaml

pipeline:
  pooled: {type: attend, inputs: [maps, asked], hidden: 64, heads: 2}
