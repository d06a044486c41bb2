# All of MMSD2.0 on one consumer GPU, with no Google account. It has never run on a GPU.
extends: tweets
data: {path: coderchen01/MMSD2.0, shift: null}
train: {batch_size: 16, learning_rate: 5e-4}
evaluate: {margin_posts: 100}
compute: {generation_batch: 128, micro_batch: 4, feature_cache_gb: 5, checkpoint_steps: 200}
