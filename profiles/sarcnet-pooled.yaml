# The loop with four samples per post, pooled over iterations, so that hard posts are trained on too.
extends: sarcnet-loop
bootstrap: {samples: 4, pool: true}
iterations: 2  # A third does not raise the validation score of `star`.
runs:
  verified: [{method: v-star, seed: 0, of: star}]
