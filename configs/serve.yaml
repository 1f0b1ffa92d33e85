# Serves the digits model over HTTP on localhost, answering single requests in batches:
#   aioflow run configs/serve.yaml
#   curl -s localhost:8000/example | curl -s --json @- localhost:8000/predict
name: serve
entry: jobs/serve.py:main
args:
  port: 8000 # 0 takes any free one; the first line printed says which
  model: null # a safetensors file to load, or to save to after training if it is not there
  epochs: 20
  max_size: 64 # requests in a batch
  max_wait: 0.002 # seconds that a request waits for others
  max_queue: 1024 # with this many waiting, the answer is 503
device: auto
