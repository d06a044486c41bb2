# `star` as in `sarcnet`, greedy and without the guards. It continues after a label collapse.
extends: sarcnet
guards: {sample: false, centre: false, balance: false, weight_answer: false, fit_label: false, min_class_share: 0}
seeds: [0]
runs: {iterated: [{method: star}], matched: [], explained: []}
report: {method: star}
