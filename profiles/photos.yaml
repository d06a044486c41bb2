# A base for your own photographs: extend it, and set data.path. See docs/data.md.
# Constrained choices: the model describes each image, and trains on every post's label.
data: {path: data/sarcnet_english/posts.csv}
prompt:
  turns:
    - {ask: Describe the picture briefly., start: The picture shows, max_tokens: 20, fixed: true}
    - ask: 'Caption: "{caption}" Is the caption sincere or sarcastic?'
      start: The caption is
      choices: [sincere, sarcastic]
      yes_needs: sarcastic
  direct: 'Caption: "{caption}"'
  follow_ups:  # Only for `joint`: after a "no", and after a "yes".
    - ask: What does the picture show?
      start: The picture shows
      max_tokens: 20
      then: The caption is meant as written.
    - {ask: What does the author really mean?, start: "", max_tokens: 32}
guards: {fit_label: true}  # Train on every post, regardless of params.yaml.
# At twice this learning rate, the loss diverges on some data. Lower it for a larger model, or if
# the run warns about its score. With far fewer steps, the model underfits a small dataset.
train: {batch_size: 8, learning_rate: 1.2e-3, min_steps: 60}
evaluate: {margin_posts: 0}
compute: {micro_batch: 4}
methods:
  label-only: {learning_rate: null}  # As in `train`.
  joint: {losses: {labels: 1, explanation: 0.5}, explains: after, learning_rate: 6e-4}
iterations: 1
runs:
  iterated: [{method: star}]  # It needs no detector, and matches or beats `s3` on SarcNet.
  matched: [{method: label-only, of: star}]
report: {method: star}
export: {method: star}
