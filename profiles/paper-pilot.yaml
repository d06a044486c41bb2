# A small trial of `paper`: one run, on 200 posts of each split, with no Google account.
extends: paper
data: {pilot: 200}
focus: {detector: local}
seeds: [0]
runs: {iterated: [{method: s3}], matched: [], verified: [], compared: []}
