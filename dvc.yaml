# check ─▶ prepare ─▶ bootstrap k ─▶ perturb k ─▶ train k ─▶ evaluate k ─▶ gather ─▶ report ─▶ export
#                         ▲                          │
#                         └──────── k + 1 ───────────┘
#
# Each stage is one notebook. Iteration 1 has stages of its own, since it starts from no adapter and
# its bootstrap is shared by all methods. A stage depends on code, data and models through the
# fingerprints in runs/<name>/sources, which the first stage rewrites in every run.

vars:
  - params_file: params.yaml # `make repro PROFILE=name` runs a copy of this file with another.
  - papermill: python lib/run_stage.py # It fails a stage whose inputs are edited while it runs.

stages:
  fingerprint:
    desc: Hash the code, the data and the models
    cmd: ${papermill}
    always_changed: true
    deps: [data/scenes]
    outs:
      - runs/${name}/sources: {cache: false}

  check:
    desc: Check the settings and the machine
    cmd: ${papermill} notebooks/00_check.ipynb
    params:
      - ${params_file}:
    deps: ["runs/${name}/sources/00_check.json"]
    outs:
      # Not cached, so that DVC never skips the stage's downloads by restoring it.
      - runs/${name}/checked.json: {cache: false}
      - runs/${name}/notebooks/00_check.ipynb

  prepare:
    desc: Read and split the posts
    cmd: ${papermill} notebooks/01_prepare.ipynb
    params: ["${params_file}": [data, focus.detector]]
    deps:
      - runs/${name}/checked.json
      - runs/${name}/sources/data.json
      - runs/${name}/sources/01_prepare.json
    outs:
      - runs/${name}/data
      - runs/${name}/notebooks/01_prepare.ipynb

  evaluate_untrained:
    desc: Evaluate the untrained model
    cmd: ${papermill} notebooks/05_evaluate.ipynb iteration=0
    params: ["${params_file}": [model, prompt, focus, evaluate]]
    deps:
      - runs/${name}/data/evaluation.jsonl
      - runs/${name}/sources/model.json
      - runs/${name}/sources/detector.json
      - runs/${name}/sources/05_evaluate.json
    outs:
      - runs/${name}/predictions/untrained.jsonl
      - runs/${name}/notebooks/05_evaluate-untrained.ipynb
      - runs/${name}/metrics/untrained.json

  first_bootstrap:
    foreach: ${seeds} # Unlike `matrix`, `foreach` reports a value that is not a list.
    do:
      desc: Bootstrap all methods, seed ${item}, iteration 1
      cmd: ${papermill} notebooks/02_bootstrap.ipynb seed=${item} iteration=1
      params: ["${params_file}": [model, prompt, bootstrap, guards]]
      deps:
        - runs/${name}/data/train.jsonl
        - runs/${name}/sources/model.json
        - runs/${name}/sources/02_bootstrap.json
      outs:
        - runs/${name}/untrained/responses-seed${item}.jsonl
        - runs/${name}/notebooks/02_bootstrap-seed${item}-iter1.ipynb

  first_perturb:
    desc: Select the training sets of ${item.run.method}, seed ${item.run.seed}, iteration ${item.iteration.k}
    matrix: &first_iteration
      run: ${runs.iterated}
      iteration: [{k: 1}]
    cmd: &perturb_cmd >-
      ${papermill} notebooks/03_perturb.ipynb
      method=${item.run.method} seed=${item.run.seed} iteration=${item.iteration.k}
    params: &perturb_params
      - ${params_file}: [model, prompt, bootstrap, guards, focus, "methods.${item.run.method}"]
    deps:
      - runs/${name}/data/train.jsonl
      - runs/${name}/untrained/responses-seed${item.run.seed}.jsonl
      - runs/${name}/sources/methods/${item.run.method}.json
      - runs/${name}/sources/03_perturb.json
    outs: &perturb_outs
      - runs/${name}/${item.run.method}/seed${item.run.seed}/iter${item.iteration.k}/sets
      - runs/${name}/notebooks/03_perturb-${item.run.method}-seed${item.run.seed}-iter${item.iteration.k}.ipynb

  first_train: &train
    desc: Train ${item.run.method}, seed ${item.run.seed}, iteration ${item.iteration.k}
    matrix: *first_iteration
    cmd: >-
      ${papermill} notebooks/04_train.ipynb
      method=${item.run.method} seed=${item.run.seed} iteration=${item.iteration.k}
    params:
      - ${params_file}: [model, prompt, train, guards.weight_answer, "methods.${item.run.method}"]
    deps:
      - runs/${name}/data/train.jsonl
      - runs/${name}/${item.run.method}/seed${item.run.seed}/iter${item.iteration.k}/sets
      - runs/${name}/sources/model.json
      - runs/${name}/sources/methods/${item.run.method}.json
      - runs/${name}/sources/04_train.json
    outs:
      - runs/${name}/${item.run.method}/seed${item.run.seed}/iter${item.iteration.k}/adapter
      - runs/${name}/notebooks/04_train-${item.run.method}-seed${item.run.seed}-iter${item.iteration.k}.ipynb
      - runs/${name}/${item.run.method}/seed${item.run.seed}/iter${item.iteration.k}/losses.csv

  first_evaluate: &evaluate
    desc: Evaluate ${item.run.method}, seed ${item.run.seed}, iteration ${item.iteration.k}
    matrix: *first_iteration
    cmd: >-
      ${papermill} notebooks/05_evaluate.ipynb
      method=${item.run.method} seed=${item.run.seed} iteration=${item.iteration.k}
    params: ["${params_file}": [model, prompt, focus, evaluate, later_iterations]]
    deps:
      - runs/${name}/data/evaluation.jsonl
      - runs/${name}/${item.run.method}/seed${item.run.seed}/iter${item.iteration.k}/adapter
      - runs/${name}/sources/detector.json
      - runs/${name}/sources/05_evaluate.json
    outs:
      - runs/${name}/predictions/${item.run.method}-seed${item.run.seed}-iter${item.iteration.k}.jsonl
      - runs/${name}/notebooks/05_evaluate-${item.run.method}-seed${item.run.seed}-iter${item.iteration.k}.ipynb
      - runs/${name}/metrics/${item.run.method}/seed${item.run.seed}/iter${item.iteration.k}.json

  bootstrap:
    desc: Bootstrap ${item.run.method}, seed ${item.run.seed}, iteration ${item.iteration.k}
    matrix: &later_iterations
      run: ${runs.iterated}
      iteration: ${later_iterations}
    cmd: >-
      ${papermill} notebooks/02_bootstrap.ipynb
      method=${item.run.method} seed=${item.run.seed} iteration=${item.iteration.k}
    params: ["${params_file}": [model, prompt, bootstrap, guards, "methods.${item.run.method}"]]
    deps:
      - runs/${name}/data/train.jsonl
      - runs/${name}/${item.run.method}/seed${item.run.seed}/iter${item.iteration.prev}/adapter
      - runs/${name}/${item.run.method}/seed${item.run.seed}/iter${item.iteration.prev}/sets/history.jsonl
      - runs/${name}/sources/02_bootstrap.json
    outs:
      - runs/${name}/${item.run.method}/seed${item.run.seed}/iter${item.iteration.k}/responses.jsonl
      - runs/${name}/notebooks/02_bootstrap-${item.run.method}-seed${item.run.seed}-iter${item.iteration.k}.ipynb

  perturb:
    desc: Select the training sets of ${item.run.method}, seed ${item.run.seed}, iteration ${item.iteration.k}
    matrix: *later_iterations
    cmd: *perturb_cmd
    params: *perturb_params
    deps:
      - runs/${name}/data/train.jsonl
      - runs/${name}/${item.run.method}/seed${item.run.seed}/iter${item.iteration.k}/responses.jsonl
      - runs/${name}/sources/methods/${item.run.method}.json
      - runs/${name}/sources/03_perturb.json
    outs: *perturb_outs

  train:
    <<: *train
    matrix: *later_iterations
    deps:
      - runs/${name}/data/train.jsonl
      - runs/${name}/${item.run.method}/seed${item.run.seed}/iter${item.iteration.k}/sets
      - runs/${name}/${item.run.method}/seed${item.run.seed}/iter${item.iteration.prev}/adapter
      - runs/${name}/sources/model.json
      - runs/${name}/sources/methods/${item.run.method}.json
      - runs/${name}/sources/04_train.json

  evaluate:
    <<: *evaluate
    matrix: *later_iterations

  # The experiments. Each has a list under `runs`, and no stages while that list is empty.

  matched_train:
    desc: Train ${item.run.method}, seed ${item.run.seed} on the labels
    matrix: {run: "${runs.matched}"}
    cmd: >-
      ${papermill} notebooks/experiments/train_on_labels.ipynb
      method=${item.run.method} seed=${item.run.seed}
    params:
      - ${params_file}:
          [model, prompt, train, guards, focus, later_iterations, "methods.${item.run.method}"]
    deps:
      - runs/${name}/data/train.jsonl
      - runs/${name}/sources/model.json
      - runs/${name}/${item.run.of}/seed${item.run.seed}
      - runs/${name}/sources/methods/${item.run.method}.json
      - runs/${name}/sources/experiments/train_on_labels.json
    outs:
      - runs/${name}/${item.run.method}/seed${item.run.seed}/iter1/adapter
      - runs/${name}/${item.run.method}/seed${item.run.seed}/iter1/losses.csv
      - runs/${name}/notebooks/train_on_labels-${item.run.method}-seed${item.run.seed}.ipynb

  matched_evaluate:
    <<: *evaluate
    matrix: {run: "${runs.matched}", iteration: [{k: 1}]}
    params: ["${params_file}": [model, prompt, focus, evaluate, "methods.${item.run.method}"]]
    deps:
      - runs/${name}/data/train.jsonl # Demonstrations may be retrieved from it.
      - runs/${name}/data/evaluation.jsonl
      - runs/${name}/${item.run.method}/seed${item.run.seed}/iter1/adapter
      - runs/${name}/sources/detector.json
      - runs/${name}/sources/05_evaluate.json

  verifier_train:
    desc: Train the verifier ${item.run.method}, seed ${item.run.seed}
    matrix: {run: "${runs.verified}"}
    cmd: >-
      ${papermill} notebooks/experiments/train_verifier.ipynb
      method=${item.run.method} seed=${item.run.seed}
    params:
      - ${params_file}:
          [model, prompt, train, guards, later_iterations, "methods.${item.run.method}"]
    deps:
      - runs/${name}/data/train.jsonl
      - runs/${name}/sources/model.json
      - runs/${name}/${item.run.of}/seed${item.run.seed}
      - runs/${name}/sources/methods/${item.run.method}.json
      - runs/${name}/sources/experiments/train_verifier.json
    outs:
      - runs/${name}/${item.run.method}/seed${item.run.seed}/iter1/adapter
      - runs/${name}/${item.run.method}/seed${item.run.seed}/iter1/losses.csv
      - runs/${name}/notebooks/train_verifier-${item.run.method}-seed${item.run.seed}.ipynb

  verify:
    desc: Rank candidates with ${item.run.method}, seed ${item.run.seed}
    matrix: {run: "${runs.verified}"}
    cmd: ${papermill} notebooks/experiments/verify.ipynb method=${item.run.method} seed=${item.run.seed}
    params:
      - ${params_file}:
          [model, prompt, bootstrap, evaluate.splits, experiments.candidates, later_iterations,
           "methods.${item.run.method}"]
    deps:
      - runs/${name}/data/evaluation.jsonl
      - runs/${name}/${item.run.of}/seed${item.run.seed}
      - runs/${name}/${item.run.method}/seed${item.run.seed}/iter1/adapter
      - runs/${name}/sources/experiments/verify.json
    outs:
      - runs/${name}/predictions/${item.run.method}-seed${item.run.seed}-candidates.jsonl
      - runs/${name}/notebooks/verify-${item.run.method}-seed${item.run.seed}.ipynb

  explained_train:
    desc: Train ${item.run.method}, seed ${item.run.seed} on references
    matrix: {run: "${runs.explained}"}
    cmd: >-
      ${papermill} notebooks/experiments/train_on_references.ipynb
      method=${item.run.method} seed=${item.run.seed}
    params:
      - ${params_file}: [model, prompt, train, guards.weight_answer, "methods.${item.run.method}"]
    deps:
      - runs/${name}/data/train.jsonl
      - runs/${name}/sources/model.json
      - runs/${name}/data/references.jsonl
      - runs/${name}/sources/methods/${item.run.method}.json
      - runs/${name}/sources/experiments/train_on_references.json
    outs:
      - runs/${name}/${item.run.method}/seed${item.run.seed}/iter1/adapter
      - runs/${name}/${item.run.method}/seed${item.run.seed}/iter1/losses.csv
      - runs/${name}/notebooks/train_on_references-${item.run.method}-seed${item.run.seed}.ipynb

  explained_evaluate:
    <<: *evaluate
    matrix: {run: "${runs.explained}", iteration: [{k: 1}]}

  score_explanations:
    desc: Score the explanations of ${item.run.method}, seed ${item.run.seed}
    matrix: {run: "${runs.explained}"}
    cmd: >-
      ${papermill} notebooks/experiments/score_explanations.ipynb
      method=${item.run.method} seed=${item.run.seed}
    params:
      - ${params_file}: [model, prompt, experiments.bertscore_model, experiments.bertscore_layer]
    deps:
      - runs/${name}/data/evaluation.jsonl
      - runs/${name}/data/to-explain.jsonl
      - runs/${name}/${item.run.method}/seed${item.run.seed}/iter1/adapter
      - runs/${name}/predictions/untrained.jsonl
      - runs/${name}/predictions/${item.run.method}-seed${item.run.seed}-iter1.jsonl
      - runs/${name}/sources/scorer.json
      - runs/${name}/sources/experiments/score_explanations.json
    outs:
      - runs/${name}/predictions/${item.run.method}-seed${item.run.seed}-references.jsonl
      - runs/${name}/notebooks/score_explanations-${item.run.method}-seed${item.run.seed}.ipynb

  hosted:
    desc: Query the hosted model ${item.run.name}
    matrix: {run: "${runs.hosted}"}
    cmd: ${papermill} notebooks/experiments/hosted.ipynb name=${item.run.name}
    params: ["${params_file}": [runs.hosted, prompt, data.seed, experiments.subset]]
    deps:
      - runs/${name}/data/evaluation.jsonl
      - runs/${name}/sources/experiments/hosted.json
    outs:
      - runs/${name}/predictions/${item.run.name}-seed0-hosted.jsonl
      - runs/${name}/notebooks/hosted-${item.run.name}.ipynb

  probe:
    desc: Probe ${item.run.method}, seed ${item.run.seed}
    matrix: {run: "${runs.probed}"}
    cmd: ${papermill} notebooks/experiments/probe.ipynb method=${item.run.method} seed=${item.run.seed}
    params: ["${params_file}": [model, prompt, focus, experiments.probe_posts, later_iterations]]
    deps:
      - runs/${name}/data/evaluation.jsonl
      - runs/${name}/predictions/untrained.jsonl
      - runs/${name}/${item.run.method}/seed${item.run.seed}
      - runs/${name}/metrics/${item.run.method}/seed${item.run.seed} # A proxy for its predictions.
      - runs/${name}/sources/detector.json
      - runs/${name}/sources/experiments/probe.json
    outs:
      - runs/${name}/predictions/${item.run.method}-seed${item.run.seed}-probes.jsonl
      - runs/${name}/predictions/${item.run.method}-seed${item.run.seed}-explanations.jsonl
      - runs/${name}/notebooks/probe-${item.run.method}-seed${item.run.seed}.ipynb

  compare:
    desc: Compare ${item.run.first} with ${item.run.second}, seed ${item.run.seed}
    matrix: {run: "${runs.compared}"}
    cmd: >-
      ${papermill} notebooks/experiments/compare.ipynb
      first=${item.run.first} second=${item.run.second} seed=${item.run.seed}
    params: ["${params_file}": [experiments.study_posts, experiments.candidates, later_iterations]]
    deps:
      - runs/${name}/predictions
      - runs/${name}/sources/experiments/compare.json
    outs:
      - runs/${name}/comparisons/${item.run.first}-${item.run.second}-seed${item.run.seed}
      - runs/${name}/notebooks/compare-${item.run.first}-${item.run.second}-seed${item.run.seed}.ipynb

  gather:
    desc: Collect all predictions
    cmd: ${papermill} notebooks/06_gather.ipynb
    params:
      - ${params_file}:
          [data, model, prompt, bootstrap, guards, focus, train, evaluate, experiments, report,
           export, methods, runs, later_iterations]
    deps:
      - runs/${name}/data
      - runs/${name}/predictions
      - runs/${name}/sources/outside.json
      - runs/${name}/sources/06_gather.json
    outs:
      - runs/${name}/report/predictions
      - runs/${name}/report/findings
      - runs/${name}/report/run.json
      - runs/${name}/posts.html
      - runs/${name}/notebooks/06_gather.ipynb
    plots:
      - runs/${name}/curves/losses.csv: {template: notebooks/curves.json, x: step, y: value}
      - runs/${name}/curves/scores.csv: {template: notebooks/curves.json, x: iteration, y: f1}

  report:
    desc: Write the tables and figures
    cmd: ${papermill} notebooks/07_report.ipynb
    deps:
      - runs/${name}/report/predictions
      - runs/${name}/report/findings
      - runs/${name}/report/run.json
      - runs/${name}/sources/07_report.json
      - notebooks/paper.csv
    outs:
      - runs/${name}/report/tables
      - runs/${name}/report/figures
      - runs/${name}/report/scores.csv
      - runs/${name}/notebooks/07_report.ipynb
    metrics: ["runs/${name}/report/metrics.json"]

  export:
    desc: Export ${export.method} to models/${name}
    cmd: ${papermill} notebooks/08_export.ipynb
    params: ["${params_file}": [export, task, data, model, prompt, guards, runs, later_iterations]]
    deps:
      - runs/${name}/${export.method}
      - runs/${name}/predictions
      - runs/${name}/report/tables # For the model card's warnings.
      - runs/${name}/sources/08_export.json
    outs:
      - models/${name}: {persist: true} # Otherwise DVC would delete user-added files.
      - runs/${name}/notebooks/08_export.ipynb

  try_your_own:
    desc: Predict with the exported model
    cmd: ${papermill} notebooks/09_try_your_own.ipynb
    deps:
      - models/${name}
      - runs/${name}/report/tables # The notebook prints the final metrics.
      - runs/${name}/sources/09_try_your_own.json
    outs: ["runs/${name}/notebooks/09_try_your_own.ipynb"]
