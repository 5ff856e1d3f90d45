"""Pretrained encoders give the library's own features. Most models here are tiny, with random weights."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from streamrun.components import hub
from streamrun.errors import Mistake
from streamrun.rundir import checkpoints
from tests.support import ROOT

TEXTS = ["The cat sat", "a dog", "", "the dog sat on the cat " * 5, "cats", "a cat", "dog", "a dog sat on a cat"]
TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
CONFIG = """\
seed: 1
data:
  rows: {train: rows.csv}
pipeline:
  prepared: {type: pretrained_%s, inputs: %s, model: model}
  features: {type: pretrained, inputs: prepared, freeze: true}
"""
HEAD = """\
  target: {type: labels, inputs: kind}
  logits: {type: mlp, inputs: features, size: target}
  loss: {type: cross_entropy, inputs: [logits, target]}
training: {epochs: 2}
"""


@pytest.fixture
def transformers():
    torch.manual_seed(0)
    return pytest.importorskip("transformers")


@pytest.fixture
def pictures(project):
    random = np.random.default_rng(0)
    images = [Image.fromarray(random.integers(256, size=(40 + n, 60 - n, 3), dtype=np.uint8)) for n in range(8)]
    for number, image in enumerate(images):
        image.save(f"{number}.png")
    project.write("rows.csv", "text,image,kind\n" + "".join(f"{t},{n}.png,{n % 2}\n" for n, t in enumerate(TEXTS)))
    return images


@pytest.fixture
def bert(project, pictures, transformers):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "dog", "sat", "a", "##s"]
    tokenizer = transformers.BertTokenizer({word: index for index, word in enumerate(words)})
    config = transformers.BertConfig(vocab_size=len(words), max_position_embeddings=12, **TINY)
    model = transformers.BertForMaskedLM(config).eval()
    tokenizer.save_pretrained("model")
    model.save_pretrained("model")
    project.write("config.yaml", CONFIG % ("tokens", "text"))
    return [model.bert(**tokenizer(t, truncation=True, max_length=12, return_tensors="pt"))[0][0] for t in TEXTS]


def assert_features(project, source, expected, *overrides):
    rows = project.streams(source, "features", *overrides)
    for row, values in zip(rows, expected, strict=True):
        np.testing.assert_allclose(row["features"], values.detach(), atol=1e-4)


def test_text_gives_the_librarys_states_and_is_pooled_as_the_model_says(project, bert):
    assert_features(project, "config.yaml", bert, "pipeline.features.output=states")
    assert_features(project, "config.yaml", [states.mean(0) for states in bert])
    steps = [
        {"type": f"sentence_transformers.models.{name}", "path": name} for name in ("Pooling", "Normalize", "Dense")
    ]
    project.write("model/modules.json", json.dumps(steps[:2]))
    project.write("model/Pooling/config.json", '{"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}')
    assert_features(project, "config.yaml", [states[0] / states[0].norm() for states in bert])
    project.write("model/modules.json", json.dumps(steps))
    assert "not supported" in project.refused("validate", "config.yaml")


def test_a_run_is_frozen_or_fine_tuned_and_opens_without_the_model(project, bert):
    config = project.write("config.yaml", CONFIG % ("tokens", "text") + HEAD)
    frozen, tuned = project.train(config), project.train(config, "pipeline.features.freeze=false")
    assert "'features' is frozen and its inputs are fixed" in (frozen / "run.log").read_text()
    assert "cut to 12 tokens" in (frozen / "run.log").read_text()
    shutil.rmtree("model")
    assert_features(project, frozen, [states.mean(0) for states in bert])
    before, after = (checkpoints.read(run / "checkpoints/best.safetensors")[0] for run in (frozen, tuned))
    key = "features.model.encoder.layer.0.output.dense.weight"
    assert 0 < (before[key] - after[key]).abs().max() < 0.01


def test_pickles_foreign_code_and_missing_weights_are_refused(project, bert):
    config = json.loads((project.path / "model/config.json").read_text())
    project.write("model/own.py", "open('ran', 'w')")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    for change, message in ((own, "never run"), ({"num_hidden_layers": 2}, "lacks 16 of the model's weights")):
        project.write("model/config.json", json.dumps(config | change))
        assert message in project.refused("validate", "config.yaml")
    (project.path / "model/model.safetensors").rename("model/pytorch_model.bin")
    assert "never read" in project.refused("validate", "config.yaml")
    assert "there is no folder" in project.refused("validate", "config.yaml", "pipeline.prepared.model=./absent")
    assert not (project.path / "ran").exists()


@pytest.mark.parametrize("kind", ["resnet", "vit"])
def test_images_give_the_librarys_vector_and_maps(project, pictures, transformers, kind):
    if kind == "resnet":
        config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1])
        processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}, image_mean=[0.1, 0.5, 0.7])
    else:
        config = transformers.ViTConfig(image_size=32, patch_size=8, **TINY)
        processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    model = transformers.AutoModelForImageClassification.from_config(config).eval()
    model.save_pretrained("model")
    processor.save_pretrained("model")
    states = model.base_model(**processor(pictures, return_tensors="pt")).last_hidden_state
    maps = states if kind == "resnet" else states[:, 1:].reshape(8, 4, 4, 8).permute(0, 3, 1, 2)
    project.write("config.yaml", CONFIG % ("pixels", "image"))
    assert_features(project, "config.yaml", maps, "pipeline.features.output=maps")

    augmented = (
        CONFIG.replace("inputs: prepared", "inputs: moved") + "  moved: {type: augment, inputs: prepared, flip: 1}\n"
    )
    run = project.train(project.write("config.yaml", augmented % ("pixels", "image") + HEAD))
    shutil.rmtree("model")
    assert_features(project, run, states.mean((2, 3)) if kind == "resnet" else states[:, 0])


def published(name):
    try:
        return hub.fetch(name, None)
    except Mistake as mistake:
        pytest.skip(f"the hub cannot be reached: {mistake}")


def test_the_minilm_config_gives_the_published_models_vectors(project, transformers):
    folder = published("sentence-transformers/all-MiniLM-L6-v2")
    texts = [f"Win {number} prizes{' now' * number}" for number in range(10)]
    project.write("sms-spam/SMSSpamCollection", "".join(f"{n % 2}\t{text}\n" for n, text in enumerate(texts)))
    rows = project.streams(ROOT / "configs/sms_minilm.yaml", "text,meaning", "parameters.data_dir=.")
    model, tokenizer = (auto.from_pretrained(folder) for auto in (transformers.AutoModel, transformers.AutoTokenizer))
    assert len(rows) == 2
    for row in rows:
        vector = model(**tokenizer(row["text"], return_tensors="pt")).last_hidden_state[0].mean(0).detach()
        np.testing.assert_allclose(row["meaning"], vector / vector.norm(), atol=1e-5)


def test_the_resnet_config_gives_the_published_models_vectors(project, pictures, transformers):
    folder = published("microsoft/resnet-50")
    for number in range(6):
        project.write(f"images/{number % 2}/{number}.png", (project.path / f"{number}.png").read_bytes())
    overrides = ["parameters.data_dir=.", "data.pictures.test=33%", "data.pictures.validation=null"]
    rows = project.streams(ROOT / "configs/image_folder_resnet.yaml", "image,features", *overrides)
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    pixels = processor([Image.open(row["image"]) for row in rows], return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(folder)(**pixels).pooler_output.flatten(1).detach()
    np.testing.assert_allclose([row["features"] for row in rows], expected, atol=1e-3)
