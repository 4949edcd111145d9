# docs/architecture.md explains the stages. `plan` gives each of the others a small file with its own settings and the
# hash of its own code, so a stage reruns only when that file changes.
stages:
  plan:
    cmd: python -m stages.plan
    deps: [stages/plan.py, src/feddg, plugins]
    params: [profile, only, profiles, datasets, recipes, experiments, tables]
    outs: [plan]
  download:
    foreach: [demo, pacs, office_home, vlcs]
    do:
      cmd: python -m stages.download ${item}
      deps: [stages/download.py, src/feddg/data, "plan/data/${item}.json"]
      outs: ["data/images/${item}"]
  ingest:
    foreach: ${datasets}
    do:
      cmd: python -m stages.download ${key}
      deps: [stages/download.py, src/feddg/data, "plan/data/${key}.json", "${item.path}"]
      params: ["datasets.${key}"]
      outs: ["data/images/${key}"]
  split:
    cmd: python -m stages.split
    deps: [stages/split.py, src/feddg/data/split.py, plan/split.json, data/images]
    outs: [data/splits]
  parts:
    foreach: ${recipes}
    do:
      cmd: python -m stages.parts ${key}
      deps: [stages/parts.py, src/feddg/parts, "plan/parts/${key}.json", data/images]
      outs: ["data/parts/${key}"]
  train:
    foreach: ${experiments}
    do:
      cmd: python -m stages.train ${profile} ${key}
      deps:
        - stages/train.py
        - plan/train/${key}.json
        - data/splits/experiments/${key}.json
        - data/parts/${item.recipe}/${key}.json
      params: ["experiments.${key}"]
      outs: ["runs/${profile}/${key}"]
  evaluate:
    cmd: python -m stages.evaluate ${profile}
    deps:
      - stages/evaluate.py
      - src/feddg/evaluation
      - src/feddg/pipeline/report.py
      - src/feddg/reporting/series.py
      - src/feddg/reporting/write.py
      - plan/report.json
      - runs/${profile}
    outs: ["data/evaluated/${profile}"]
    metrics:
      - reports/${profile}/metrics.json: {cache: false}
    plots:
      - reports/${profile}/curves: {cache: false, x: round, y: source_val}
  tables:
    cmd: python -m stages.tables
    deps:
      - stages/tables.py
      - src/feddg/pipeline/report.py
      - src/feddg/reporting
      - plan/report.json
      - data/evaluated/${profile}
    outs:
      - reports/${profile}/results.csv: {cache: false}
      - reports/${profile}/tables.md: {cache: false}
      - reports/${profile}/tables.tex: {cache: false}
      - reports/${profile}/tables.csv: {cache: false}
      - reports/${profile}/tex: {cache: false}
      - reports/${profile}/index.html: {cache: false}
