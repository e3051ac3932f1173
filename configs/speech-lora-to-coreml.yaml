# All six tasks: loads a LoRA for wav2vec2, merges it, adds characters, saves the model,
# converts it to Core ML, and verifies both.
checkpoint: ../runs/speech-lora
base: facebook/wav2vec2-base-960h
lora:
  merge: true
vocab:
  add_tokens: [É, Ñ]
coreml:
  convert: true
  precision: float16
  minimum_target: iOS18
  windows: [5]                  # Seconds. Several, as in [5, 15], share one set of weights.
  audio: [../runs/speech.wav]   # Core ML must transcribe it as torch does.
output: ../runs/releases/{name}/{id}
