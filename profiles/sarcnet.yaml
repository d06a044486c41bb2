# Constrained choices on real posts.
# First run `python data/make_sarcnet.py DOWNLOAD`: see docs/data.md.
extends: photos
focus: {detector: local}
# This is `label-only`'s best learning rate on the validation posts.
train: {learning_rate: 2.4e-3, min_steps: 0}  # Exactly one epoch, however many posts a method selects.
seeds: [0, 1, 2]
runs:
  iterated: [{method: s3}, {method: star}]
  matched:
    - {method: label-only, of: s3}
    - {method: multi-view, seed: 0, of: s3}
    - {method: retrieval, seed: 0, of: s3}
    - {method: caption-only, seed: 0, of: s3}
report: {method: s3}
where_present:
  data/tweets_shift:
    data: {shift: data/tweets_shift}
  data/more:
    data: {references: data/more, reference_posts: 500}
    runs: {explained: [{method: joint, seed: 0}]}
