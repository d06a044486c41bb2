"""Load a vision-language model, tokenize dialogues, and compute log-probabilities."""
