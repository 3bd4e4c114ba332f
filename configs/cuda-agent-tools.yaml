# A recipe with tools, modelled on CUDA Agent (not a reproduction), on Dr. Kernel 8B's model, tasks and GPUs.
# Give it a large random seed, which a scratch script cannot guess.
# Dr. Kernel's cold-start chats have no tool calls. Collect your own, as docs/agents.md shows, and name them in sft.data.
extends: drkernel-8b
recipe: cuda-agent-tools  # data/recipes/cuda-agent-tools.yaml
policy:
  model: Qwen/Qwen3-8B  # it can call tools before any training
  chat_template: null
  max_context_tokens: 32768
sft:
  data: null
env:
  prompt: default
