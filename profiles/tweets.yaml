# Real tweets: a substitute for MMSD2.0, in its layout. docs/data.md says how it differs.
data:
  path: data/tweets
  shift: data/tweets_shift

prompt:
  turns:
    - ask: 'Caption: "{caption}" What is going on?'
      start: The picture shows
      max_tokens: 16
  direct: 'Caption: "{caption}"'

bootstrap:
  temperature: 0.3

guards:
  fit_label: false  # It needs choices.

focus:
  detector: local
  min_score: 0.9
  entities: syntax
  sigma: 90

train:
  epochs: 1
  learning_rate: 1.2e-3

evaluate:
  margin_posts: 12

compute:
  micro_batch: 4

methods:
  label-only: {learning_rate: null}  # As in `train`.

runs:
  matched: []
