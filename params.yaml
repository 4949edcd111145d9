# The one switch: demo, cpu or paper. docs/settings.md describes every key.
profile: demo

# Run a slice. Each list that is not empty takes the place of the profile's own.
only:
  datasets: []
  experiments: []
  held_out: []
  seeds: []

profiles:
  cpu:
    note: a reduced setting, too short to rank methods
    datasets: [pacs]
    seeds: [0]
    experiments: [fedavg, mcsad, fedavg_ccnet, control_cells, control_linear, frozen_dinov2]
    recipes:
      mcsad: {image_size: 112, rounds: 10, local_steps: 40}
      frozen: {}

# Your own images, as `name: {path: folder, archive or CSV}`.
datasets: {}

recipes:
  mcsad:
    rounds: 40
    batch_size: 16
    optimizer: {name: sgd, lr: 0.001, schedule: cosine, final_lr: 0.0001, momentum: 0.9, weight_decay: 0.0005}
    augment: {crop: 0.7, flip: true, jitter: 0.4, grayscale: 0.1}
    split: {validation: 0.2}
    options:
      csa: {blocks: [1, 2], eta: 1.0}
      supcon: {weight: 1.0}
      cdrm: {weight: 4.0, temperature: 1.5}
  frozen:
    rounds: 1
    parts: {variant: fast, regions: image, encoder: facebook/dinov2-small}
    split: {validation: 0.2}

experiments:
  fedavg: {recipe: mcsad, backbone: resnet18}
  mcsad: {recipe: mcsad, backbone: resnet18, components: [csa, supcon, cdrm]}
  frozen_dinov2: {recipe: frozen, backbone: frozen, aggregator: ridge}
