# Reduces a photograph to 16 colours. For a picture of your own:
#   aioflow run configs/kmeans.yaml --set args.image=holiday.jpg
name: kmeans
entry: jobs/kmeans.py:main
args:
  image: null # relative to the working folder; null for a photograph that scikit-learn ships
  output: out/kmeans.png
  colours: 16
  iterations: 30
  seed: 0
device: auto
timeout: 10m
