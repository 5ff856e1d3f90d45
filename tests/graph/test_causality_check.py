import pytest

CONFIG = """
seed: 1
data: {text: {format: windows, size: 12, train: text.txt}}
pipeline:
  letters: {type: tokens, inputs: text, unit: characters}
  target: {like: letters, inputs: next}
  embedded: {type: embedding, inputs: letters, size: 8}
  logits: {type: mlp, inputs: states, size: target}
  loss: {type: cross_entropy, inputs: [logits, target]}
"""


@pytest.mark.parametrize(
    ("model", "sound", "peeking"),
    [("transformer, heads: 2", "causal=true", "causal=false"), ("rnn, size: 4", "layers=2", "bidirectional=true")],
)
def test_a_language_model_may_not_see_the_next_token(project, model, sound, peeking):
    project.write("text.txt", "the quick brown fox jumps over the lazy dog. " * 5)
    config = project.write("config.yaml", f"{CONFIG}  states: {{type: {model}, inputs: embedded}}\n")
    project.run("validate", config, f"pipeline.states.{sound}")
    message = project.refused("validate", config, f"pipeline.states.{peeking}")
    assert "pipeline.states: lets a step see later ones of 'letters'" in message
    project.run("validate", config, f"pipeline.states.{peeking}", "pipeline.target.inputs=text")


@pytest.mark.parametrize("target", ["inputs: text, end: true", "inputs: next, start: true", "inputs: next, end: true"])
def test_start_and_end_tokens_do_not_hide_it(project, target):
    project.write("text.txt", "the quick brown fox jumps over the lazy dog. " * 5)
    own = CONFIG.replace("like: letters, inputs: next", f"type: tokens, unit: characters, {target}")
    config = project.write("config.yaml", f"{own}  states: {{type: rnn, size: 4, inputs: embedded}}\n")
    project.run("validate", config, marked := "pipeline.letters.start=true")
    assert "see later ones" in project.refused("validate", config, marked, "pipeline.states.bidirectional=true")
