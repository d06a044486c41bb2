# Joint training: `joint` learns the labels of `tweets` and MORE's explanations.
# For posts of your own, extend it and set data.path.
extends: photos
data: {path: data/tweets, references: data/more, reference_posts: 500, score_references: true}
seeds: []  # Nothing here needs a bootstrap.
runs:
  iterated: []
  explained: [{method: joint, seed: 0}]
  matched: [{method: label-only, seed: 0, of: joint}]
report: {method: joint}
export: {method: joint}
