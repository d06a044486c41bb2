# Table 5: metaphors in MET-Meme. The paper names the model; the rest is as in `paper`, or ours.
extends: paper
task: metaphor
data: {path: data/met_meme, shift: null, caption_characters: 400}  # OPT reads 2,048 tokens.
model: {name: Salesforce/blip2-opt-2.7b, picture_size: 224}
prompt:
  turns:
    - ask: 'This meme says "{caption}". Explain whether it is meant literally.'
      start: ""
      max_tokens: 48
  cue: Is the meme a metaphor?
  hints: [The meme is literal., The meme is a metaphor.]
runs: {iterated: [{method: s3}], matched: [], verified: [], compared: []}
