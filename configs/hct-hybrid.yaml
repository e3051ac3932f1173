# Releases an HCT folder as a whole model. The base gives the names, the dtypes, the tokenizer,
# and the tensors that the converter left out.
checkpoint: ../runs/base-hct
base: ../runs/base
fill_missing_from_base: true
output: ../runs/releases/{name}/{id}
