# Turns a hybrid TDT and CTC Core ML bundle into a CTC-only one. It needs no checkpoint.
coreml:
  source: ../runs/parakeet-hybrid
  drop_outputs: [encoder_proj]
  model_name: parakeet-ctc-110m-coreml
  version: 1.1.0
output: ../runs/releases/{name}/{id}
