# Overrides of params.yaml, so that tuning a profile does not change the benchmark.
# It is the paper's loop: a sampled explanation and then the cue, with summed losses of weight 1.
model: {picture_size: 384}
prompt:
  turns:
    - {ask: 'Caption: "{caption}" What is going on?', start: The picture shows, max_tokens: 28}
bootstrap: {temperature: 1}
guards: {weight_answer: false}
train: {epochs: 2, batch_size: 8, learning_rate: 1.2e-3, beta: 0.1, over_tokens: sum}
compute: {micro_batch: 8}  # A whole batch in each pass, as in the stock recipe.
methods:
  s3: {losses: {focusing: 1}}
