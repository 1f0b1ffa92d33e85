# Labels pictures with a pretrained model. It needs the `examples` and `torch` extras, and
# transformers:
#   aioflow run configs/classify.yaml --set args.input=photos
#
# Each picture gets one line of JSON: its `file`, and its `labels` and `scores` or else an `error`.
# Pictures in tar shards are named `shard.tar/member.jpg`. After Ctrl-C or a kill, run it again, on
# any number of ranks: what is in the output is not done twice. Delete the output to start afresh.
#
# Returns, for the whole output, classified (a count) and corrupt (their names), and also
# stray_files, which are neither pictures nor shards, and the stage that was the bottleneck.
name: classify
entry: jobs/classify.py:main
args:
  input: null # a folder of pictures or tar shards, or one shard; null for scikit-learn's photographs
  output: out/classify.jsonl
  model: microsoft/resnet-50 # a name on the Hugging Face Hub, or a folder
  top: 5 # labels for each picture
  batch_size: 16
device: auto
