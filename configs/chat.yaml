# Serves a chat model on localhost, in the protocol of OpenAI's API (a 270 MB download):
#   aioflow run configs/chat.yaml
#   curl -s localhost:8000/v1/chat/completions --json '{"messages": [{"role": "user", "content": "Hi"}]}'
name: chat
entry: jobs/chat.py:main
args:
  port: 8000 # 0 takes any free one; the first line printed says which
  model: HuggingFaceTB/SmolLM2-135M-Instruct # a Llama-family model on the Hub, or its folder
  dtype: float32 # of the weights; bfloat16 halves their memory
  context: 8192 # tokens in a prompt and its reply, or the model's limit if that is lower
  max_size: 8 # replies written at once
  max_queue: 64 # with this many more waiting, the answer is 503
  prefill: 64 # tokens of prompts read in a step; fewer keep the other replies smoother
device: auto
