# Start here. Everything below `profiles` is presets, which docs/reference/settings.md describes.
#
#   dvc repro                        the demo: drawn images, a few minutes
#   dvc exp run -S profile=paper -S 'only.experiments=[fedavg]' -S 'only.datasets=[pacs]' \
#     -S 'only.held_out=[sketch]' -S 'only.seeds=[0]'
#                                    one cell of a paper's table
#   dvc exp run -S rounds=5          a variant of every experiment
#   dvc exp run -S +experiments.csa.rounds=5
#                                    a variant of one; a key that this file lacks needs the +

# demo, cpu (PACS at a reduced setting) or paper (the papers' own settings, for a GPU).
profile: demo

# Run a slice. Each list that is not empty takes the place of the profile's own. `feddg list` has the names.
only:
  datasets: []
  experiments: []
  held_out: []
  seeds: []

# A setting here holds for every experiment. recipes.mcsad.rounds would hold for one recipe's.
rounds: null
local_steps: null
batch_size: null
image_size: null
optimizer: {lr: null}

# Your own images, as `name: {path: folder, archive or CSV}`. Name them in `only.datasets`.
datasets: {}

profiles:
  demo:
    note: a demonstration that ranks nothing
    datasets: [demo]
    drawn_images: 40
    seeds: [0]
    experiments: [fedavg, mcsad, fedavg_ccnet, frozen_dinov2, csa]
    and_added: true
    held_out: {demo: [painted]}
    every_domain: [fedavg, mcsad, fedavg_ccnet, frozen_dinov2]
    recipes:
      mcsad:
        precision: fp32
        image_size: 64
        rounds: 2
        local_steps: 2
        batch_size: 8
        freeze_batch_norm: true
        optimizer: {lr: 0.001, schedule: constant}
        options:
          csac: {private_effort: 1}
          i2adr: {teacher_effort: 1}
          l2aot: {critic_effort: 1, width: 8}
          ddaig: {width: 8}
      fedpartwhole:
        precision: fp32
        image_size: 64
        rounds: 2
        local_steps: 2
        batch_size: 8
        split: {validation: 0.2}
        parts: {variant: fast, prompts: 4}
        options:
          mobilenet: {network: microsoft/resnet-18}
      frozen: {precision: fp32}
      encoder: {precision: fp32}
      lora: {rounds: 2, local_steps: 2, batch_size: 8}
      ensemble: {rounds: 2, local_steps: 2, batch_size: 8}
      small: {precision: fp32, rounds: 2, local_steps: 2, batch_size: 8}
  cpu:
    note: a reduced setting, too short to rank methods
    datasets: [pacs]
    seeds: [0]
    experiments: [
      fedavg, mcsad, fedavg_ccnet, control_cells, control_linear, frozen_dinov2, frozen_siglip2, zero_shot_siglip2,
      student_siglip2]
    recipes:
      mcsad: {image_size: 112, rounds: 10, local_steps: 40, options: {csac: {private_effort: 2}}}
      pooled:
        batch_size: 16
        options: {i2adr: {teacher_effort: 3}, l2aot: {critic_effort: 1, width: 8}, ddaig: {width: 16}}
      fadh: {local_steps: 20}
      l2aot: {local_steps: 20}
      fedpartwhole:
        image_size: 112
        rounds: 5
        local_steps: 10
        batch_size: 64
        parts: {variant: fast}
  paper:
    datasets: [pacs, office_home, vlcs]
    seeds: [0, 1, 2]
    # These need PACS's published lists, which no download has. With the lists, name them in `only.experiments`.
    leave_out: [mcsad_released, fedavg_released]

recipes:
  mcsad:
    backbone: resnet18
    rounds: 40
    batch_size: 16
    optimizer: {name: sgd, lr: 0.001, schedule: cosine, final_lr: 0.0001, momentum: 0.9, weight_decay: 0.0005}
    augment: {crop: 0.7, flip: true, jitter: 0.4, grayscale: 0.1}
    split: {validation: 0.2}
    options:
      csa: {blocks: [1, 2], eta: 1.0}
      supcon: {weight: 1.0}
      cdrm: {weight: 4.0, temperature: 1.5}
    datasets:
      office_home:
        batch_size: 30
        optimizer: {lr: 0.002}
        split: {validation: 0.1}
        options: {csa: {eta: 0.3}, supcon: {weight: 1.0}, cdrm: {weight: 0.7}, kl: {weight: 0.7}}
      vlcs:
        options: {csa: {eta: 1.0}, supcon: {weight: 0.3}, cdrm: {weight: 0.3}, kl: {weight: 0.3}}
  # Its step costs several of FedAvg's, so a profile may shorten it alone.
  fadh: {extends: mcsad}
  # The data path and the averaging of MCSAD's authors' code.
  released_mcsad:
    extends: mcsad
    benchmarks: [pacs]
    max_steps: 156
    drop_last: true
    oracle: true
    options: {fedavg: {weights: uniform}}
    datasets:
      pacs: {split: {kind: published}}
  # One client with all source images, whose round is an epoch.
  pooled: {extends: mcsad, clients: {pooled: true}}
  # The centralized rows, each at the settings of its authors' code. These first ones build on Dassl's plain training.
  dassl:
    extends: pooled
    rounds: 50
    batch_size: 64
    drop_last: true
    optimizer: {lr: 0.001, final_lr: 0}
    augment: {crop: 1, translate: true, jitter: 0, grayscale: 0}
    split: {validation: 0.1}
  dael: {extends: dassl, rounds: 40, batch_size: 30, optimizer: {lr: 0.002}}
  ddaig: {extends: dassl, rounds: 25, batch_size: 16, optimizer: {lr: 0.0005, schedule: step}}
  i2adr: {extends: dassl, rounds: 150, batch_size: 128, optimizer: {lr: 0.008}, options: {i2adr: {teacher_effort: 30}}}
  # No code is published. It has a recipe of its own so that a profile may shorten it alone.
  l2aot: {extends: dassl}
  # And these build on JiGen's code, whose ResNet-18 command turns Nesterov's momentum on.
  jigen:
    extends: pooled
    rounds: 30
    batch_size: 128
    drop_last: true
    optimizer: {name: nesterov, lr: 0.001, schedule: step}
    augment: {crop: 0.8, grayscale: 0}
    split: {validation: 0.1}
  eisnet: {extends: jigen, rounds: 100, batch_size: 64, optimizer: {name: sgd, weight_decay: 0.00002, drop_after: 0.6}}
  # Its code adds a partner to each of 16 images, so a step has 32 and an epoch has each image twice.
  fact: {extends: jigen, rounds: 50, local_epochs: 2, batch_size: 32}
  rsc:
    extends: jigen
    rounds: 20
    batch_size: 64
    optimizer: {name: sgd, lr: 0.01}
    augment: {grayscale: 0.1}
    options: {rsc: {samples: 0.3, growth: 0.2}}
  domaindrop:
    {extends: jigen, rounds: 50, batch_size: 64, drop_last: false, optimizer: {lr: 0.002}, augment: {grayscale: 0.1}}
  # 10,000 steps, each with 128 images of each of three sources.
  masf:
    extends: pooled
    rounds: 100
    local_steps: 100
    batch_size: 384
    optimizer: {name: adam, lr: 0.00001, schedule: constant, weight_decay: 0}
    augment: {crop: 1, jitter: 0, grayscale: 0}
    split: {validation: 0.1}
  fedpartwhole:
    benchmarks: [pacs, vlcs]
    backbone: mobilenet
    rounds: 10
    local_epochs: 5
    batch_size: 256
    drop_last: true
    optimizer: {name: lion, lr: 0.0003, betas: [0.95, 0.98], weight_decay: 0.05}
    augment: {jitter: 0.4, grayscale: 0.1}
    split: {validation: 0.1}
    parts: {variant: exact}
    oracle: true
    datasets:
      vlcs: {split: {kind: published}}
  # The training that made FedPartWhole's published cells. Each row's optimiser stands in its experiment.
  released:
    extends: fedpartwhole
    rounds: 11
    datasets:
      vlcs: {split: {score: test}}
  # Each recipe has a parts stage of its own, so these two keep the CNN rows from waiting for SAM.
  ccnet: {extends: fedpartwhole, backbone: ccnet}
  released_ccnet: {extends: released, backbone: ccnet}
  frozen:
    backbone: frozen
    rounds: 1
    parts: {variant: fast, regions: image, encoder: facebook/dinov2-small}
    split: {validation: 0.2}
  # Heads on a foundation encoder's cached features (docs/reference/methods.md).
  encoder:
    backbone: probe
    encoder: {models: [google/siglip2-base-patch16-224]}
    rounds: 1
    select_by: balanced_accuracy
    split: {validation: 0.2}
  lora:
    extends: encoder
    backbone: lora
    aggregator: ridge_fedavg
    encoder: {last_blocks: 2}
    rounds: 5
    local_steps: 8
    batch_size: 16
    optimizer: {name: adamw, lr: 0.001, schedule: cosine, weight_decay: 0}
  depths: {extends: encoder, encoder: {depths: [0.6, 0.85]}}
  ensemble:
    extends: depths
    backbone: ensemble
    aggregator: heads_fedavg
    rounds: 5
    batch_size: 16
    freeze_batch_norm: true
    optimizer: {name: adamw, lr: 0.0003, schedule: cosine, final_lr: 0, warmup_rounds: 1, weight_decay: 0.01}
    # At a lower scale, the network's surer logits would outvote the frozen member whatever their weights.
    options: {clip: {length: 1.0}, heads_fedavg: {scales: [7, 10, 15, 25, 40, 70]}}
  # For a few thousand images from sites that differ in stain, light and scale.
  small:
    backbone: resnet18_levelled
    image_size: 64
    rounds: 8
    local_steps: 8
    batch_size: 16
    select_by: balanced_accuracy
    # The rate goes with `clip`, without which training at a tenth of it is already unstable.
    optimizer: {name: sgd, lr: 0.1, schedule: cosine, final_lr: 0.0005, warmup_rounds: 1}
    split: {validation: 0.2}

experiments:
  fedavg: {recipe: mcsad}
  mcsad: {recipe: mcsad, components: [csa, supcon, cdrm]}
  fedavg_ccnet: {recipe: ccnet}
  frozen_dinov2: {recipe: frozen, aggregator: ridge}

  # For use at a new site
  frozen_depths: {recipe: depths, aggregator: weighted_ridge}
  ensemble: {recipe: ensemble, components: [survey, clip]}
  frozen_siglip2: {recipe: encoder, aggregator: weighted_ridge}
  zero_shot_siglip2: {recipe: encoder, aggregator: zero_shot}
  frozen_joined:
    {recipe: encoder, aggregator: weighted_ridge, encoder: {models: [google/siglip2-base-patch16-224, facebook/dinov2-small]}}
  lora_siglip2: {recipe: lora}
  lora_mcsad_siglip2: {recipe: lora, components: [csa, supcon, cdrm]}
  small_fedavg: {recipe: small, components: [shift, clip]}
  small_mcsad: {recipe: small, components: [shift, clip, csa, supcon, cdrm]}
  private_siglip2: {recipe: encoder, aggregator: private_means, privacy: {epsilon: 2}, options: {probe: {names: false}}}
  private_sgd_siglip2:
    recipe: encoder
    privacy: {epsilon: 2, sampling: 0.5}
    options: {probe: {names: false}}
    rounds: 10
    local_steps: 4
    batch_size: 128
    optimizer: {lr: 3, weight_decay: 0}
  student_siglip2: {recipe: mcsad, components: [teacher], freeze_batch_norm: true}

  # MCSAD's Tables 1 to 3
  ga: {recipe: mcsad, aggregator: ga}
  csac: {recipe: mcsad, aggregator: csac}
  elcfs: {recipe: mcsad, components: [elcfs]}
  ccst: {recipe: mcsad, components: [ccst]}
  fadh: {recipe: fadh, components: [fadh]}
  stablefdg: {recipe: mcsad, components: [stablefdg]}
  copa: {recipe: mcsad, components: [copa]}
  deepall: {recipe: dassl}
  central_mixstyle:
    {recipe: dassl, components: [mixstyle], datasets: {office_home: {options: {mixstyle: {blocks: [1, 2]}}}}}
  central_efdmix: {recipe: dassl, components: [efdmix], benchmarks: [pacs]}
  central_dsu: {recipe: dassl, components: [dsu], benchmarks: [pacs]}
  central_rsc: {recipe: rsc, components: [mirror, rsc]}
  jigen: {recipe: jigen, components: [jigen]}
  eisnet: {recipe: eisnet, components: [eisnet], benchmarks: [pacs, office_home]}
  masf: {recipe: masf, components: [masf], benchmarks: [pacs]}
  dael: {recipe: dael, components: [dael], benchmarks: [pacs, office_home]}
  l2aot: {recipe: l2aot, components: [l2aot]}
  ddaig: {recipe: ddaig, components: [ddaig], benchmarks: [pacs, office_home]}
  fact: {recipe: fact, components: [fact], benchmarks: [pacs, office_home]}
  styleneophile: {recipe: dassl, components: [styleneophile], benchmarks: [pacs, office_home]}
  i2adr: {recipe: i2adr, components: [i2adr], benchmarks: [pacs]}
  domaindrop: {recipe: domaindrop, components: [domaindrop]}

  # FedAvg's controls: the sources pooled, and each alone
  fedavg_pooled: {recipe: pooled}
  local_only: {recipe: mcsad, clients: {alone: true}}

  # Later baselines, under MCSAD's recipe
  fedsam: {recipe: mcsad, components: [fedsam]}
  fedsr: {recipe: mcsad, components: [fedsr]}
  fediir:
    recipe: mcsad
    components: [fediir]
    datasets: {office_home: {options: {fediir: {weight: 0.0005}}}, vlcs: {options: {fediir: {weight: 0.005}}}}
  fedomg: {recipe: mcsad, aggregator: fedomg}
  fedadam: {recipe: mcsad, aggregator: fedadam}
  fedbn: {recipe: mcsad, components: [fedbn]}
  swad: {recipe: mcsad, components: [swad]}

  # MCSAD's Tables 4 to 7
  csa: {recipe: mcsad, components: [csa], benchmarks: [pacs]}
  csa_supcon: {recipe: mcsad, components: [csa, supcon], benchmarks: [pacs]}
  csa_cdrm: {recipe: mcsad, components: [csa, cdrm], benchmarks: [pacs]}
  csa_block1: {recipe: mcsad, components: [csa], options: {csa: {blocks: [1]}}, benchmarks: [pacs]}
  csa_block2: {recipe: mcsad, components: [csa], options: {csa: {blocks: [2]}}, benchmarks: [pacs]}
  csa_block3: {recipe: mcsad, components: [csa], options: {csa: {blocks: [3]}}, benchmarks: [pacs]}
  csa_block123: {recipe: mcsad, components: [csa], options: {csa: {blocks: [1, 2, 3]}}, benchmarks: [pacs]}
  dsu: {recipe: mcsad, components: [dsu], benchmarks: [pacs]}
  advstyle: {recipe: mcsad, components: [advstyle], benchmarks: [pacs]}
  am: {recipe: mcsad, components: [am], benchmarks: [pacs]}
  mixstyle: {recipe: mcsad, components: [mixstyle], benchmarks: [pacs]}
  efdmix: {recipe: mcsad, components: [efdmix], benchmarks: [pacs]}
  randaug: {recipe: mcsad, components: [randaug], benchmarks: [pacs]}
  csa_kl: {recipe: mcsad, components: [csa, kl], benchmarks: [pacs]}
  csa_cofc: {recipe: mcsad, components: [csa, cofc], benchmarks: [pacs]}

  # FedPartWhole's Tables 1 to 3
  fedavg_cnn: {recipe: fedpartwhole}
  am_cnn: {recipe: fedpartwhole, components: [am]}
  am_ccnet: {recipe: ccnet, components: [am]}
  fedprox_cnn: {recipe: fedpartwhole, components: [fedprox]}
  fedprox_ccnet: {recipe: ccnet, components: [fedprox]}
  rsc_cnn: {recipe: fedpartwhole, components: [rsc]}
  rsc_ccnet: {recipe: ccnet, components: [rsc]}
  scaffold_cnn: {recipe: fedpartwhole, aggregator: scaffold}
  scaffold_ccnet: {recipe: ccnet, aggregator: scaffold}
  agglomerator: {recipe: fedpartwhole, backbone: agglomerator}
  distill: {recipe: ccnet, backbone: agglomerator, components: [distill]}
  ccnet_1head: {recipe: ccnet, options: {ccnet: {heads: 1}}, benchmarks: [pacs]}
  ccnet_2heads: {recipe: ccnet, options: {ccnet: {heads: 2}}, benchmarks: [pacs]}

  # What CCNet's accuracy is owed to
  control_cells: {recipe: ccnet, parts: {regions: cells}}
  # At CCNet's rate a head on unit-length features barely moves. This one is chosen on source validation.
  control_linear: {recipe: ccnet, backbone: frozen, parts: {regions: image}, optimizer: {lr: 0.1}}
  ccnet_eq1:
    recipe: ccnet
    benchmarks: [pacs]
    options: {ccnet: {attention: {radius: 1.5, normalise_keys: false, damp_self: false}}}

  # As each paper's released code has it (docs/reference/departures.md)
  fedavg_released: {recipe: released_mcsad}
  mcsad_released:
    {recipe: released_mcsad, components: [csa, supcon, cdrm], options: {csa: {reading: released}, cdrm: {per: sample}}}
  fedavg_cnn_released: {recipe: released, optimizer: {lr: 0.000012}}
  fedavg_ccnet_released: {recipe: released_ccnet, optimizer: {lr: 0.000012}}
  am_cnn_released: {recipe: released, components: [am], optimizer: {lr: 0.001, schedule: step, drop_after: 0.72}}
  am_ccnet_released:
    {recipe: released_ccnet, components: [am], optimizer: {lr: 0.001, schedule: step, drop_after: 0.72}}
  fedprox_cnn_released:
    recipe: released
    components: [fedprox]
    optimizer: {name: sgd, lr: 0.0003, weight_decay: 0.0005, schedule: step, drop_after: 0.9}
  fedprox_ccnet_released:
    recipe: released_ccnet
    components: [fedprox]
    optimizer: {name: sgd, lr: 0.0003, weight_decay: 0.0005, schedule: step, drop_after: 0.9}
  rsc_cnn_released: {recipe: released, optimizer: {schedule: step, drop_after: 0.72}}
  rsc_ccnet_released: {recipe: released_ccnet, optimizer: {schedule: step, drop_after: 0.72}}
  scaffold_cnn_released:
    recipe: released
    aggregator: scaffold
    options: {scaffold: {reading: released}}
    optimizer: {name: sgd, lr: 0.0004, weight_decay: 0.0005, schedule: step, drop_after: 0.9}
  scaffold_ccnet_released:
    recipe: released_ccnet
    aggregator: scaffold
    options: {scaffold: {reading: released}}
    optimizer: {name: sgd, lr: 0.000012, weight_decay: 0.0005}
  agglomerator_released: {recipe: released, backbone: agglomerator, optimizer: {lr: 0.000012}}
  distill_released: {recipe: released_ccnet, backbone: agglomerator, components: [distill], optimizer: {lr: 0.000012}}
  ccnet_1head_released:
    {recipe: released_ccnet, options: {ccnet: {heads: 1}}, optimizer: {lr: 0.000002}, benchmarks: [pacs]}
  ccnet_2heads_released:
    {recipe: released_ccnet, options: {ccnet: {heads: 2}}, optimizer: {lr: 0.000002}, benchmarks: [pacs]}

# What `feddg run` tries without --experiment, in this order, as far as its budget goes.
families: [frozen_depths, ensemble]

# Tables besides the papers' ten.
tables:
  controls:
    title: "Controls: what CCNet's accuracy is owed to"
    parameters: true
    rows:
      CCNet on SAM's masks: fedavg_ccnet
      CCNet on grid cells, no SAM: control_cells
      Linear head on the same encoder: control_linear
      CCNet with Eq. 1 as printed: ccnet_eq1
      Ridge head on DINOv2: frozen_dinov2
  released:
    title: The training of each paper's released code
    oracle: true
    rows:
      FedAvg: fedavg_released
      MCSAD: mcsad_released
      FedAvg + CNN: fedavg_cnn_released
      FedAvg + CCNet: fedavg_ccnet_released
      AM + CNN: am_cnn_released
      AM + CCNet: am_ccnet_released
      FedProx + CNN: fedprox_cnn_released
      FedProx + CCNet: fedprox_ccnet_released
      RSC + CNN, which masks nothing: rsc_cnn_released
      RSC + CCNet, which masks nothing: rsc_ccnet_released
      Scaffold + CNN: scaffold_cnn_released
      Scaffold + CCNet: scaffold_ccnet_released
      Distill Part Whole: distill_released
      Agglomerator: agglomerator_released
      CCNet, 1 head: ccnet_1head_released
      CCNet, 2 heads: ccnet_2heads_released
