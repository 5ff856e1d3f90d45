"""Image folders, files, bytes and arrays, as the `image` encoder gives them."""

import functools
import io
import struct
import warnings
import zlib
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import ExifTags, Image, ImageOps

from streamrun.data import pictures
from tests.support import read_csv

FOLDER = """\
seed: 1
data:
  photos: {train: photos}
pipeline:
  pixels: {type: image, inputs: image}
"""
CLASSIFIER = """\
  maps: {type: convnet, inputs: pixels, channels: 4}
  flat: {type: flatten, inputs: maps}
  target: {type: labels, inputs: label}
  logits: {type: mlp, inputs: flat, size: target}
  loss: {type: cross_entropy, inputs: [logits, target]}
  prediction: {type: decode, inputs: logits}
  predictions: {type: export, inputs: [image, prediction]}
  grid: {type: image_grid, inputs: [pixels, label, prediction]}
training: {epochs: 15, optimizer: {type: adam, lr: 5e-2}}
"""


def saved(image, kind="PNG", **options):
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


def plain(colour, size=(8, 6), mode="RGB"):
    return saved(Image.new(mode, size, colour))


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def pixels_of(project, *overrides, config=FOLDER):
    rows = project.streams(project.write("config.yaml", config), "pixels", *overrides)
    return np.array([row["pixels"] for row in rows])


def refusal(project, *overrides, config=FOLDER):
    return project.refused("validate", project.write("config.yaml", config), *overrides)


def test_a_folder_trains_and_its_run_predicts_new_images(project):
    for name in ("red/1.png", "red/more/2.PNG", "blue/1.png", "blue/2.png"):
        project.write(f"photos/{name}", plain(name.partition("/")[0]))
    for name in (".DS_Store", "red/._1.png", "red/Thumbs.db", "cover.png", ".ipynb_checkpoints/1.png"):
        project.write(f"photos/{name}", b"not an image")
    run = project.train(project.write("config.yaml", FOLDER + CLASSIFIER))
    log = (run / "run.log").read_text()
    assert all(note in log for note in ("3 hidden files", "1 stray files", "1 images outside a class folder")), log
    assert [(row["image"], row["prediction"]) for row in read_csv(run / "exports/predictions.train.csv")] == [
        ("photos/blue/1.png", "blue"),
        ("photos/blue/2.png", "blue"),
        ("photos/red/1.png", "red"),
        ("photos/red/more/2.PNG", "red"),
    ]
    colours = {colour for _, colour in Image.open(run / "exports/grid.train.png").getcolors(2**16)}
    assert {(255, 0, 0), (0, 0, 255)} <= colours

    (project.path / "photos").rename(project.path / "gone")
    project.write("new/a.jpg", saved(Image.new("RGB", (50, 90), "red"), "JPEG"))
    for data in ("new", "new/a.jpg"):
        assert [row["prediction"] for row in project.streams(run, "prediction", "--data", data)] == ["red"]


def test_a_wrapping_folder_is_no_class_and_splits_are_refused(project):
    for name in ("a", "b"):
        project.write(f"photos/wrapper/{name}/1.png", plain("red"))
    assert [row["label"] for row in project.streams(project.write("config.yaml", FOLDER), "label")] == ["a", "b"]
    for name in ("train", "val"):
        project.write(f"split/{name}/a/1.png", plain("red"))
    assert "splits, not classes" in refusal(project, "data.photos.train=split")


def test_every_mode_gives_one_shape_and_red_stays_red(project):
    red, grey = Image.new("RGB", (8, 6), "red"), Image.new("L", (8, 6), 128)
    files = {
        "0.png": (saved(grey), [0.502] * 3),
        "1.png": (saved(grey.convert("LA")), [0.502] * 3),
        "2.png": (saved(red.quantize()), [1, 0, 0]),
        "3.bmp": (saved(red.resize((30, 30)), "BMP"), [1, 0, 0]),
        "4.png": (saved(red.convert("RGBA")), [1, 0, 0]),
        "5.jpg": (saved(red.convert("CMYK"), "JPEG"), [1, 0, 0]),
        "6.png": (saved(Image.fromarray(np.full((6, 8), 2**14, np.uint16))), [0.25] * 3),
        "7.png": (plain((0, 0, 0, 0), mode="RGBA"), [1, 1, 1]),
        "8.jpg": (saved(red, "WEBP", lossless=True), [1, 0, 0]),
    }
    for name, (content, _) in files.items():
        project.write(f"photos/a/{name}", content)
    pixels = pixels_of(project)
    assert pixels.shape == (9, 3, 6, 8)
    np.testing.assert_allclose(pixels.mean((2, 3)), [colour for _, colour in files.values()], atol=0.01)


def test_one_colour_image_among_many_grey_ones_keeps_its_colour(project):
    for number in range(300):
        project.write(f"photos/a/{number:03}.png", plain(9, (2, 2), "L"))
    assert pixels_of(project).shape == (300, 1, 2, 2)
    project.write("photos/a/001.png", plain("red", (2, 2)))
    assert pixels_of(project)[1, :, 0, 0].tolist() == [1, 0, 0]


def test_grey_images_of_16_bits_keep_their_precision(project):
    values = np.arange(12, dtype=np.uint16).reshape(3, 4) + 1000
    project.write("photos/a/1.png", saved(Image.fromarray(values)))
    np.testing.assert_allclose(pixels_of(project, "pipeline.pixels.max_value=4095")[0, 0], values / 4095, rtol=1e-6)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_an_image_is_turned_upright(project, kind):
    stored = Image.new("RGB", (40, 20), "white")
    stored.paste("black", (0, 0, 20, 20))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # to be turned clockwise by a quarter
    project.write("photos/a/1.jpg", saved(stored, kind, exif=exif))
    (pixels,) = pixels_of(project)
    assert pixels.shape == (3, 40, 20)
    assert pixels[:, :18].max() < 0.1 < 0.9 < pixels[:, 22:].min()


def huge_png():
    header = b"IHDR" + struct.pack(">IIBBBBB", 50_000, 50_000, 8, 2, 0, 0, 0)
    return plain("red")[:12] + header + struct.pack(">I", zlib.crc32(header)) + plain("red")[33:]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (saved(Image.fromarray(noise(0, 64, 64, 3)), "JPEG")[:1500], "truncated"),
        (saved(Image.fromarray(noise(0, 64, 64, 3)))[:1500], "truncated"),
        (b"", "not an image"),
        (huge_png(), "more than the limit"),
    ],
    ids=["jpeg", "png", "empty", "huge"],
)
def test_a_bad_image_is_named(project, content, reason):
    for number in range(8):
        project.write(f"photos/a/{number}.png", content if number == 6 else plain("red"))
    project.write("photos/b/1.png", plain("red"))
    message = refusal(project, config=FOLDER + CLASSIFIER)
    assert "photos/a/6.png" in message and reason in message


def pillows_pixels(content):
    """As RGB, with transparency over white. None where Pillow cannot decode the file."""
    try:
        with warnings.catch_warnings(action="ignore"):
            image = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGBA")
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError):
        return None
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image))[..., :3]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "TIFF", "BMP", "WEBP"])
def test_a_mangled_file_gives_pillows_pixels_or_is_refused_by_its_place(kind):
    intact = saved(Image.fromarray(noise(0, 12, 12, 3)), kind)
    random = np.random.default_rng(0)
    mangled = [intact[:20], intact + b"junk"]
    for at in random.integers(400, size=40):
        mangled.append(intact[:at] + random.bytes(random.integers(4)) + intact[at + 2 :])
    decode = functools.partial(pictures.decode, mode="RGB")
    outcomes = set()
    for content in mangled:
        expected = pillows_pixels(content)
        if expected is None:
            with pytest.raises(pictures.Unreadable, match=r"\w") as refused:
                pictures.read_all(decode, [intact, content])
            assert refused.value.index == 1
            outcomes.add("refused")
        else:
            _, image = pictures.read_all(decode, [intact, content])
            np.testing.assert_array_equal(np.asarray(image), expected)
            outcomes.add("decoded")
    assert outcomes == {"refused", "decoded"}


TABLE = "data:\n  rows: {train: lists/rows.csv}\npipeline:\n  pixels: {type: image, inputs: id}\n"


def test_paths_templates_bytes_and_arrays_agree(project):
    arrays, order = noise(1, 3, 5, 7, 3), [2, 0, 1, 2]
    contents = [saved(Image.fromarray(array)) for array in arrays]
    for number, content in enumerate(contents):
        project.write(f"lists/pictures/{number:03}.png", content)
    project.write("lists/rows.csv", "id,path\n" + "".join(f"{n},pictures\\{n:03}.png\n" for n in order))
    pq.write_table(pa.table({"id": [contents[n] for n in order]}), "bytes.parquet")
    np.savez("arrays.npz", id=arrays[order])
    for overrides in (
        ["pipeline.pixels.inputs=path"],
        ["pipeline.pixels.template=pictures/{:03}.png"],
        ["pipeline.pixels.template='{:03d}.png'", "pipeline.pixels.folder=lists/pictures"],
        ["data.rows.train=bytes.parquet"],
        ["data.rows.train=arrays.npz"],
    ):
        found = pixels_of(project, *overrides, config=TABLE)
        np.testing.assert_allclose(found, arrays[order].transpose(0, 3, 1, 2) / 255, atol=1e-6)
    message = refusal(project, "pipeline.pixels.template=pictures/{}.png", config=TABLE)
    assert "rows.csv:2" in message and "pictures/2.png" in message
    assert "no effect" in refusal(project, "data.rows.train=arrays.npz", "pipeline.pixels.folder=lists", config=TABLE)


def test_a_path_that_repeats_is_decoded_once_and_a_changed_file_again(project, monkeypatch):
    decoded, decode = Counter(), pictures.decode

    def counting_decode(file, *rest):
        decoded.update([file])
        return decode(file, *rest)

    monkeypatch.setattr(pictures, "decode", counting_decode)
    for number in range(7):
        project.write(f"lists/{number}.png", plain(number, (2, 2), "L"))
    project.write("lists/rows.csv", "id,other\n" + "".join(f"{n % 7}.png,x\n" for n in range(40)))
    assert (pixels_of(project, config=TABLE)[:, 0, 0, 0] * 255).round().tolist() == [n % 7 for n in range(40)]
    assert list(decoded.values()) == [1] * 7
    project.write("lists/6.png", plain(255, (2, 2), "L"))
    assert pixels_of(project, config=TABLE)[6, 0, 0, 0] == 1


def test_resizing_stretches_crops_or_pads(project):
    array = noise(2, 4, 8, 3)
    project.write("photos/a/1.png", saved(Image.fromarray(array)))
    np.savez("arrays.npz", image=array[None] / 255)
    whole = array.transpose(2, 0, 1) / 255
    stretched = torch.nn.functional.interpolate(torch.tensor(whole)[None], (4, 4), mode="bilinear", antialias=True)[0]
    for settings, expected in (
        (["shape=4"], stretched),
        (["shape=4", "resize=crop"], whole[:, :, 2:6]),
        (["shape=8", "resize=pad"], np.pad(whole, [(0, 0), (2, 2), (0, 0)])),
        (["shape=[2, 4]", "centre=0.5"], whole[:, 1:3, 2:6]),
    ):
        for source in ("photos", "arrays.npz"):
            found = pixels_of(project, f"data.photos.train={source}", *(f"pipeline.pixels.{s}" for s in settings))
            np.testing.assert_allclose(found[0], expected, atol=0.003)


def test_shape_and_normalisation_come_from_the_training_rows_alone(project):
    arrays = noise(3, 4, 6, 6, 3)
    for number, array in enumerate(arrays):
        project.write(f"photos/a/{number}.png", saved(Image.fromarray(array)))
    project.write("held/a/1.png", plain("white", (20, 30)))
    found = pixels_of(project, "data.photos.test=held", "pipeline.pixels.normalize=true")
    assert found.shape == (1, 3, 6, 6)
    np.testing.assert_allclose(found[0, :, 0, 0], (255 - arrays.mean((0, 1, 2))) / arrays.std((0, 1, 2)), rtol=1e-4)
    found = pixels_of(project, "data.photos.test=held", "pipeline.pixels.mean=[0, 0.5, 1]", "pipeline.pixels.std=0.5")
    assert found[0, :, 0, 0].tolist() == [2, 1, 0]


def test_a_grid_of_mistakes_shows_only_those(project):
    for colour in ("red", "lime", "blue"):
        project.write(f"lists/{colour}.png", plain(colour))
    project.write("lists/rows.csv", "id,truth,guess\nred.png,a,a\nlime.png,a,b\nblue.png,,b\n")
    config = TABLE + "  grid: {type: image_grid, inputs: [pixels, truth, guess], mistakes: true}\n"
    config += "  flat: {type: flatten, inputs: pixels}\n  target: {type: labels, inputs: guess}\n"
    config += "  logits: {type: mlp, inputs: flat, size: target}\n"
    config += "  loss: {type: cross_entropy, inputs: [logits, target]}\n"
    run = project.train(project.write("config.yaml", config), "training.epochs=1")
    colours = {colour for _, colour in Image.open(run / "exports/grid.train.png").getcolors(2**16)}
    assert colours & {(255, 0, 0), (0, 255, 0), (0, 0, 255)} == {(0, 255, 0)}
    assert "should be images" in refusal(project, "pipeline.grid.inputs=[id, truth, guess]", config=config)


@pytest.mark.parametrize("schema", [False, True])
def test_jpegs_in_a_tfrecord(project, shared, schema):
    folder = shared / "data/tfrecord-mindspore/test_tf_file_3_images"
    overrides = [f"data.photos.train={folder}/train-0000-of-0001.data", "data.photos.format=tfrecord"]
    if schema:
        overrides.append(f"data.photos.schema={folder}/datasetSchema.json")
    pixels = pixels_of(project, *overrides, "pipeline.pixels.shape=8")
    assert pixels.shape == (3, 3, 8, 8) and pixels.std() > 0.05
