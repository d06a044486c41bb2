# The default run over three seeds, in the precision that `auto` selects on a recent processor.
model: {precision: bfloat16}
seeds: [0, 1, 2]
runs:
  iterated: [{method: s3}]
  matched: [{method: label-only, of: s3}]
