# Every local method and measurement on the built-in dataset.
# A row with no seed runs for each of `seeds`.
methods:
  no-self-training: {losses: {labels: 1}}  # The labels replace Eq. 3.
  # `label-only`, with self-focusing on every post. Each has the better of two weights.
  labels-noise:
    losses: {labels: 1, focusing: 0.02}
    explains: false
    learning_rate: 1.6e-3
  labels-swap:
    losses: {labels: 1, focusing: 0.1}
    explains: false
    learning_rate: 1.6e-3
    focus: {perturbation: swap}
seeds: [0, 1, 2]
runs:
  iterated:
    - {method: s3}
    - {method: star}
    - {method: no-self-training}
    - {method: no-self-calibrating}
    - {method: no-self-focusing}
    - {method: text-dpo, seed: 0}
  matched:
    - {method: label-only, of: s3}
    - {method: multi-view, seed: 0, of: s3}
    - {method: retrieval, seed: 0, of: s3}
    - {method: caption-only, seed: 0, of: s3}
    - {method: labels-noise, of: s3}
    - {method: labels-swap, of: s3}
  verified:
    - {method: v-star, seed: 0, of: star}
  probed:
    - {method: s3}
    - {method: no-self-focusing}
  compared:
    - {first: s3, second: v-star, seed: 0}
