# The published pretraining mix. Each set is a folder under `datasets`; docs/perceiver.md gives the formats.
_target_: lightning_video.data.TaskMix
tasks:  # turn one off with data.tasks.<name>=null
  imagenet:
    kind: classification
    files:
      path: ${datasets}/imagenet/train.txt
      validation_path: ${datasets}/imagenet/val.txt
      targets_path: ${datasets}/imagenet/classes.json
    mixup: {mixup_alpha: 0.8, cutmix_alpha: 1.0}
    shard_targets: true
    sampling_weight: 2.486
    batch_size: 720
  kinetics:
    kind: classification
    files: {path: '${datasets}/kinetics/annotation.json'}
    video: {count: 4, stride: 32, views: 4}
    three_crops: true
    sampling_weight: 0.76
    loss_weight: 0.1
    batch_size: 64
  moments:
    kind: classification
    files: {path: '${datasets}/moments/annotation.json'}
    video: {count: 3, stride: 32, views: 4}
    three_crops: true
    sampling_weight: 0.44
    loss_weight: 0.1
    batch_size: 112
  text:
    kind: masked_lm
    files: {path: '${datasets}/text/train.txt'}
    shard_targets: true
    sampling_weight: 2.75
    loss_weight: 0.5
  yfcc_caption:
    kind: caption
    files: &yfcc {path: '${datasets}/yfcc/train.json'}
    shard_targets: true
    sampling_weight: 0.584
    batch_size: 300
  yfcc_retrieval: {kind: retrieval, files: *yfcc, sampling_weight: 0.584, loss_weight: 0.5}
  cc12m_caption:
    kind: caption
    files: &cc12m {path: '${datasets}/cc12m/train.json'}
    shard_targets: true
    sampling_weight: 0.5057
    batch_size: 300
  cc12m_retrieval: {kind: retrieval, files: *cc12m, sampling_weight: 0.5057, loss_weight: 0.5}
  cc3m_caption:
    kind: caption
    files: &cc3m {path: '${datasets}/cc3m/train.json'}
    shard_targets: true
    sampling_weight: 0.26295
    batch_size: 300
  cc3m_retrieval: {kind: retrieval, files: *cc3m, sampling_weight: 0.26295, loss_weight: 0.5}
  vg_caption:
    kind: caption
    files: &vg {path: '${datasets}/vg/train.json'}
    shard_targets: true
    sampling_weight: 0.1766
    batch_size: 300
  vg_retrieval: {kind: retrieval, files: *vg, sampling_weight: 0.1766, loss_weight: 0.5}
  coco_caption:
    kind: caption
    files: &coco {path: '${datasets}/coco/train.json', validation_path: '${datasets}/coco/val.json'}
    shard_targets: true
    sampling_weight: 0.1144
    batch_size: 300
  coco_retrieval: {kind: retrieval, files: *coco, sampling_weight: 0.1144, loss_weight: 0.5}
  sbu_caption:
    kind: caption
    files: &sbu {path: '${datasets}/sbu/train.json'}
    shard_targets: true
    sampling_weight: 0.1383
    batch_size: 300
  sbu_retrieval: {kind: retrieval, files: *sbu, sampling_weight: 0.1383, loss_weight: 0.5}
mix: weighted
batch_size: 512
validation_batch_size: 32
workers: 8
