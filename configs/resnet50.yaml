# Trains a ResNet-50 on two ranks; needs the `torch` and `mpi` extras. For pictures of your own, in a
# folder for each class:
#   aioflow run configs/resnet50.yaml --set args.data=pets --set args.checkpoint=pets.safetensors
# It returns steps, classes, first_loss, loss (the mean of the last five) and images_per_second.
name: resnet50
entry: jobs/resnet50.py:main
args:
  data: null # relative to the working folder; null for generated pictures
  checkpoint: null # a file for the weights, momenta and loader's place; resumed if it exists
  save_every: 500 # steps; it also saves at the end
  steps: 20 # including a checkpoint's
  batch_size: 4 # of each rank
  size: 224
  lr: 2e-3
  bfloat16: false
  seed: 0
device: auto
ranks: 2
