# Self-training from a model that has learned explanations, so not from labels alone.
# First run `make repro PROFILE=more-warm-up`.
extends: sarcnet-loop
model: {adapter: models/more-warm-up}
prompt:
  turns:  # As in the warm-up.
    - {ask: 'Caption: "{caption}" What does the author really mean?', start: "", max_tokens: 32}
bootstrap: {samples: 4}
iterations: 1
seeds: [0]
runs: {iterated: [{method: star}], matched: []}
report: {method: star}
export: {method: star}
