# Metaphors in English MET-Meme. It is `photos` with another prompt.
extends: photos
task: metaphor
data: {path: data/met_meme, caption_characters: 400}
prompt:
  turns:
    - {ask: Describe the picture briefly., start: The picture shows, max_tokens: 20, fixed: true}
    - ask: 'Caption: "{caption}" Is the meme literal or metaphorical?'
      start: The meme is
      choices: [literal, metaphorical]
      yes_needs: metaphorical
  cue: Is the meme a metaphor?
  hints: [The meme is literal., The meme is a metaphor.]
train: {min_steps: 0}  # One epoch is 125 steps, so no minimum is needed.
methods:
  label-only: {learning_rate: 2.4e-3}  # Its best on SarcNet; not tuned on this dataset.
