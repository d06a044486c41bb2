# Table 3 on the built-in dataset: each loss ablated, over three seeds and three iterations.
methods:
  no-self-training: {losses: {labels: 1}}  # The labels replace Eq. 3.
iterations: 3
seeds: [0, 1, 2]
runs:
  iterated:
    - {method: s3}
    - {method: star}
    - {method: no-self-training}
    - {method: no-self-calibrating}
    - {method: no-self-focusing}
  matched: [{method: label-only, of: s3}]
  probed: [{method: s3}, {method: no-self-focusing}]
