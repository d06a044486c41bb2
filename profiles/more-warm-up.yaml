# The warm-up for `sarcnet-warm-start`: learn 500 of MORE's human-written explanations.
# It needs MORE in data/more, and SarcNet as for `sarcnet-loop`: see docs/data.md.
extends: more
data: {train_posts: 500, avoid: [data/sarcnet_english/posts.csv]}
model: {name: HuggingFaceTB/SmolVLM-256M-Instruct, picture_size: 512}
prompt:
  turns:
    - {ask: 'Caption: "{caption}" What does the author really mean?', start: "", max_tokens: 32}
evaluate: {splits: [valid]}
compute: {micro_batch: 4}
