# The paper's loop on real posts: the model samples responses, and trains on the correct ones.
# First run `python data/make_sarcnet.py DOWNLOAD`: see docs/data.md.
data: {path: data/sarcnet_english/posts.csv}
prompt:
  turns:
    # Without this description of the image, the model scores lower.
    - {ask: Describe the picture briefly., start: The picture shows, max_tokens: 20, fixed: true}
    - ask: 'Caption: "{caption}" How does the writer really feel, and why?'
      start: The writer feels
      max_tokens: 28
  direct: 'Caption: "{caption}"'
bootstrap: {temperature: 1}  # Below 1, the explanations lose diversity in each iteration.
guards: {fit_label: false}  # It needs choices.
focus: {detector: local}
train:
  batch_size: 8
  learning_rate: 1.2e-3
  over_tokens: sum  # A mean would favor short explanations.
  beta: 0.1
evaluate: {margin_posts: 0}
compute: {micro_batch: 4}
methods:
  s3: {losses: {focusing: 1}}
  label-only: {learning_rate: null}  # As in `train`.
iterations: 3
seeds: [0, 1, 2]
runs:
  iterated: [{method: s3}, {method: star}]
  matched: [{method: label-only, of: s3}]
