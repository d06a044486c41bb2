# The model says whether the image or the caption is sarcastic, but trains only on the post's label.
# SarcNet's annotators also labeled each side separately, so the report scores those choices.
extends: sarcnet
prompt:
  turns:
    - {ask: Describe the picture briefly., start: The picture shows, max_tokens: 20, fixed: true}
    - ask: Is the picture by itself sincere or sarcastic?
      start: The picture is
      choices: [sincere, sarcastic]
      yes_needs: sarcastic
    - ask: 'Caption: "{caption}" Is the caption sincere or sarcastic?'
      start: The caption is
      choices: [sincere, sarcastic]
      yes_needs: sarcastic
  yes_if: any
bootstrap: {temperature: 1}
train: {learning_rate: 8e-4}  # Not tuned.
seeds: [0]
runs: {iterated: [{method: star}], matched: [], explained: []}
report: {method: star}
